{{- define "breakeven.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* Engines admit pods with the first two labels, from the operator's namespace. */}}
{{- define "breakeven.labels" -}}
app.kubernetes.io/name: breakeven
app.kubernetes.io/component: operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and an image's name. */}}
{{- define "breakeven.image" -}}
{{- $root := first . -}}
{{- $parts := list (trimSuffix "/" $root.Values.image.registry) (last .) | compact -}}
{{ join "/" $parts }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}
