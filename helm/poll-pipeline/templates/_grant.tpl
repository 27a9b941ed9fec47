{{/*
A role and its binding. Takes `root`, a `suffix` for the name, `rules` as YAML, the `accounts` of the
release's namespace that get them, and the `namespace` they hold in: none means the whole cluster.
*/}}
{{- define "poll-pipeline.grant" -}}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $scope := eq .namespace .root.Release.Namespace | ternary "poll-pipeline.fullname" "poll-pipeline.globalName" }}
{{- $name := printf "%s-%s" (include $scope .root) .suffix }}
{{- $metadata := dict "name" $name "labels" (include "poll-pipeline.labels" .root | fromYaml) }}
{{- with .namespace }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- trim .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  {{- range .accounts }}
  - kind: ServiceAccount
    name: {{ quote . }}
    namespace: {{ $.root.Release.Namespace | quote }}
  {{- end }}
{{- end }}
