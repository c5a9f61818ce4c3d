{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-view
  labels:
    {{- include "breakeven.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [breakeven.dev]
    resources: [servedmodels, cachebenchmarks]
    verbs: [get, list, watch]
  - apiGroups: [breakeven.dev]
    resources: [servedmodels/scale]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-edit
  labels:
    {{- include "breakeven.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [breakeven.dev]
    resources: [servedmodels, cachebenchmarks]
    verbs: [create, update, patch, delete, deletecollection]
  - apiGroups: [breakeven.dev]
    resources: [servedmodels/scale]
    verbs: [update, patch]
{{- end }}
