{{- define "poll-pipeline.podRules" -}}
{{- if eq .Values.mode "sidecar" }}
# The trainer holds these too, so none of them writes.
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
{{- else }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end }}
{{- if ne .Values.mode "node" }}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{- end }}
{{- if eq .Values.mode "exec" }}
- {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
{{- if .Values.settings.ephemeral_image }}
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [""], resources: [pods/ephemeralcontainers], verbs: [patch]}
{{- end }}
{{- end }}
{{- end }}

{{- define "poll-pipeline.leaseRules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch, list, delete]}
{{- end }}

{{- if .Values.rbac.create }}
{{- $own := list (include "poll-pipeline.serviceAccountName" .) }}
{{- $pods := dict "root" . "suffix" "pods" "rules" (include "poll-pipeline.podRules" .) }}
{{- if eq .Values.mode "sidecar" }}
{{- $accounts := concat $own .Values.sidecar.serviceAccounts | uniq }}
{{- include "poll-pipeline.grant" (merge (dict "accounts" $accounts "namespace" .Release.Namespace) $pods) }}
{{- else }}
{{- include "poll-pipeline.grant" (merge (dict "accounts" $own "namespace" (include "poll-pipeline.watchNamespace" .)) $pods) }}
{{- $rules := include "poll-pipeline.leaseRules" . }}
{{- include "poll-pipeline.grant" (dict "root" . "suffix" "leases" "rules" $rules "accounts" $own "namespace" .Release.Namespace) }}
{{- end }}
{{- end }}
