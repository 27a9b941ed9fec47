{{- if eq .Values.mode "exec" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "poll-pipeline.metadata" (dict "root" .) | nindent 2 }}
spec:
  # Two at once would announce everything twice.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "poll-pipeline.agentLabels" . | nindent 6 }}
  template:
    metadata:
      {{- include "poll-pipeline.agentMetadata" . | nindent 6 }}
    spec:
      {{- include "poll-pipeline.agentPlacement" . | nindent 6 }}
      {{- if and .Values.exec.stateClaim .Values.exec.fsGroup }}
      securityContext:
        fsGroup: {{ int64 .Values.exec.fsGroup }}
      {{- end }}
      containers:
        - {{ include "poll-pipeline.container" (dict "root" . "securityContext" (include "poll-pipeline.restricted" .)) | indent 10 | trim }}
          args:
            {{- include "poll-pipeline.agentArgs" . | nindent 12 }}
          env:
            {{- include "poll-pipeline.agentEnv" . | trim | nindent 12 }}
          {{- include "poll-pipeline.probes" . | nindent 10 }}
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
        - name: state
          {{- with .Values.exec.stateClaim }}
          persistentVolumeClaim:
            claimName: {{ quote . }}
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
