{{- if and (eq .Values.mode "sidecar") .Values.sidecar.exampleJob }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "poll-pipeline.metadata" (dict "root" . "suffix" "example") | nindent 2 }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels:
        {{- include "poll-pipeline.sidecarLabels" . | nindent 8 }}
    spec:
      restartPolicy: Never
      serviceAccountName: {{ include "poll-pipeline.serviceAccountName" . }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      # The sidecar needs both: to see the trainer's processes, and to be the same user.
      shareProcessNamespace: true
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
      initContainers:
        {{- include "poll-pipeline.sidecar" . | nindent 8 }}
      containers:
        - name: trainer
          image: {{ include "poll-pipeline.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sh, -c, 'for step in $$(seq 30); do echo "step $step"; sleep 1; done']
          securityContext:
            {{- include "poll-pipeline.restricted" . | nindent 12 }}
      volumes:
        {{- include "poll-pipeline.sidecarVolumes" . | nindent 8 }}
{{- end }}
