{{- define "poll-pipeline.recoveryPodRules" -}}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
# To learn whether an evicted pod would be replaced.
- {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [get]}
- {apiGroups: [apps], resources: [statefulsets, replicasets], verbs: [get]}
- {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
- {apiGroups: [kubeflow.org], resources: [pytorchjobs], verbs: [get]}
{{- end }}

{{/* The controller creates its state itself, so that no upgrade, rollback or reinstall resets a cap. */}}
{{- define "poll-pipeline.recoveryStateRules" -}}
{{- $state := printf "%s-recovery" (include "poll-pipeline.fullname" .) -}}
- {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $state }}, {{ $state }}-evidence], verbs: [get, update]}
# RBAC can't limit `create` by name.
- {apiGroups: [""], resources: [configmaps], verbs: [create]}
- {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
{{- end }}

{{- if (.Values.recovery).enabled }}
{{- if not (include "poll-pipeline.hasController" .) }}
{{- fail "recovery.enabled needs the controller, which needs controller.enabled and the mode node or exec" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "poll-pipeline.metadata" (dict "root" . "suffix" "policy") | nindent 2 }}
data:
  policy.yaml: |
    {{- toPrettyJson .Values.recovery | nindent 4 }}
{{- if .Values.rbac.create }}
{{- $grant := dict "root" . "accounts" (list (include "poll-pipeline.controllerAccountName" .)) }}
{{- $pods := dict "suffix" "recovery-pods" "rules" (include "poll-pipeline.recoveryPodRules" .) "namespace" (include "poll-pipeline.watchNamespace" .) }}
{{ include "poll-pipeline.grant" (merge $pods $grant) }}
{{- $state := dict "suffix" "recovery-state" "rules" (include "poll-pipeline.recoveryStateRules" .) "namespace" .Release.Namespace }}
{{ include "poll-pipeline.grant" (merge $state $grant) }}
{{- end }}
{{- end }}
