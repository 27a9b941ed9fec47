{{/* What the pods of the node and exec agents share. */}}

{{- define "poll-pipeline.agentMetadata" -}}
labels:
  {{- merge (include "poll-pipeline.agentLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 2 }}
annotations:
  checksum/secret: {{ include "poll-pipeline.secretSettings" . | sha256sum | quote }}
  {{- with .Values.podAnnotations }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "poll-pipeline.agentPlacement" -}}
serviceAccountName: {{ include "poll-pipeline.serviceAccountName" . }}
{{ include "poll-pipeline.placement" . }}
{{- end }}

{{/* The pods of `helm test` have this too, so that they land where an agent runs. */}}
{{- define "poll-pipeline.placement" -}}
# A Service named poll-pipeline would otherwise add variables that look like settings.
enableServiceLinks: false
{{- range $field := list "imagePullSecrets" "priorityClassName" "runtimeClassName" "nodeSelector" "affinity" "tolerations" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- if and (eq .Values.mode "node") (kindIs "invalid" .Values.tolerations) }}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}
  - {key: amd.com/gpu, operator: Exists}
  - {key: google.com/tpu, operator: Exists}
  - {key: aws.amazon.com/neuron, operator: Exists}
  - {key: habana.ai/gaudi, operator: Exists}
{{- end }}
{{- end }}

{{/*
A line for each pod at each tick would be hundreds of MB a day in a node's logs.
The default is here and not in values.yaml, which `helm upgrade --reuse-values` ignores.
*/}}
{{- define "poll-pipeline.agentEnv" -}}
{{- if not (or (hasKey .Values.settings "print_verdicts") (regexMatch `(?i)"POLL_PIPELINE_PRINT_VERDICTS"` (toJson .Values.env))) }}
- {name: POLL_PIPELINE_PRINT_VERDICTS, value: changes}
{{- end }}
{{- include "poll-pipeline.env" . }}
{{- end }}

{{- define "poll-pipeline.agentArgs" -}}
- serve
- --mode={{ .Values.mode }}
{{ include "poll-pipeline.scopeArgs" . }}
- --state-dir=/state
{{- range .Values.extraArgs }}
- {{ toJson . }}
{{- end }}
{{- end }}
