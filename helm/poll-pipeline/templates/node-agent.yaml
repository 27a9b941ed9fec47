{{- define "poll-pipeline.nodeSecurityContext" -}}
# Added capabilities take effect only for uid 0.
runAsUser: 0
runAsGroup: 0
privileged: false
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
  # The runtime's seccomp profile allows perf_event_open only with PERFMON.
  add: [SYS_PTRACE, DAC_READ_SEARCH, PERFMON]
seccompProfile:
  type: RuntimeDefault
{{- if semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version }}
# The runtime's default profile can deny the reads of /proc that those capabilities allow.
appArmorProfile:
  type: Unconfined
{{- end }}
{{- end }}

{{- if eq .Values.mode "node" }}
{{- $podLogs := .Values.settings.pod_logs | default "/var/log/pods" }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "poll-pipeline.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "poll-pipeline.agentLabels" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      {{- include "poll-pipeline.agentMetadata" . | nindent 6 }}
        {{- if semverCompare "<1.30-0" .Capabilities.KubeVersion.Version }}
        container.apparmor.security.beta.kubernetes.io/poll-pipeline: unconfined
        {{- end }}
    spec:
      {{- include "poll-pipeline.agentPlacement" . | nindent 6 }}
      # With this, the container's own /proc lists the node's processes.
      hostPID: true
      containers:
        - {{ include "poll-pipeline.container" (dict "root" . "securityContext" (include "poll-pipeline.nodeSecurityContext" .)) | indent 10 | trim }}
          args:
            {{- include "poll-pipeline.agentArgs" . | nindent 12 }}
          env:
            {{- if .Values.node.nvidia }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
            {{- include "poll-pipeline.agentEnv" . | trim | nindent 12 }}
          {{- include "poll-pipeline.probes" . | nindent 10 }}
          volumeMounts:
            - {name: pod-logs, mountPath: {{ quote $podLogs }}, readOnly: true}
            - {name: state, mountPath: /state}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
        - name: pod-logs
          hostPath: {path: {{ quote $podLogs }}, type: Directory}
        - name: state
          {{- with .Values.node.stateHostPath }}
          hostPath:
            path: {{ printf "%s/%s" . (include "poll-pipeline.globalName" $) | quote }}
            type: DirectoryOrCreate
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
