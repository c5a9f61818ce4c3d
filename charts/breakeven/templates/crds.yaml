{{- /* Helm never upgrades a chart's crds/ folder, so these are templates. */ -}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/crds.yaml" }}
{{- end }}
