{{- range .Values.gateway.routes }}
{{- $service := replace "." "-" .model }}
{{- if not $.Values.gateway.parentRefs }}
{{- fail "gateway.routes needs gateway.parentRefs: name the Gateway to attach to" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ quote $service }}
  namespace: {{ quote .namespace }}
  labels: {{- include "breakeven.labels" $ | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # models go on serving after an uninstall
spec:
  parentRefs: {{ toJson $.Values.gateway.parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    # Only the API: metrics and probes stay inside the cluster.
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {name: {{ quote $service }}, port: 8000}
      timeouts:
        request: 0s  # a stream may last for minutes
{{- end }}
