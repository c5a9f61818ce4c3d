{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "breakeven.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.namespaces }}
    matchNames: {{ append . $.Release.Namespace | uniq | toJson }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: breakeven
    matchExpressions:
      - key: app.kubernetes.io/component
        operator: In
        values: [operator, router{{ if $monitoring.namespace }}, engine{{ end }}]
  podMetricsEndpoints:
    - port: http
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "breakeven.labels" . | fromYaml) $monitoring.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "breakeven.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  breakeven.json: |
    {{- .Files.Get "files/dashboard.yaml" | fromYaml | toPrettyJson | nindent 4 }}
{{- end }}
