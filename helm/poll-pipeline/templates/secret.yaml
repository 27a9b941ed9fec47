{{- with include "poll-pipeline.secretSettings" . }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "poll-pipeline.metadata" (dict "root" $) | nindent 2 }}
data:
  {{- trim . | nindent 2 }}
{{- end }}
