{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "poll-pipeline.metadata" (dict "root" . "suffix" "dashboard" "labels" .Values.dashboard.labels) | nindent 2 }}
data:
  poll-pipeline.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
