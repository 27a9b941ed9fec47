{{- define "poll-pipeline.controllerPodRules" -}}
# It patches pods to publish its word on the members of gangs.
- {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
# This shows each namespace that its agents are alive. OpenShift wants `delete` of whoever changes an object's owners.
- {apiGroups: [""], resources: [configmaps], resourceNames: [poll-pipeline-agents], verbs: [create, patch, delete]}
{{- end }}

{{- define "poll-pipeline.controllerLeaseRules" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, patch]}
{{- end }}

{{- if include "poll-pipeline.hasController" . }}
{{- $account := include "poll-pipeline.controllerAccountName" . }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "poll-pipeline.labels" . | nindent 4 }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $grant := dict "root" . "accounts" (list $account) }}
{{- $pods := dict "suffix" "controller-pods" "rules" (include "poll-pipeline.controllerPodRules" .) "namespace" (include "poll-pipeline.watchNamespace" .) }}
{{ include "poll-pipeline.grant" (merge $pods $grant) }}
{{- $leases := dict "suffix" "controller-leases" "rules" (include "poll-pipeline.controllerLeaseRules" .) "namespace" .Release.Namespace }}
{{ include "poll-pipeline.grant" (merge $leases $grant) }}
{{- end }}
{{- end }}
