{{- /* By default only a release that needs cluster-wide rights anyway keeps incidents: a Role can't add a CRD. */}}
{{- define "poll-pipeline.keepsIncidents" -}}
{{- $chosen := (.Values.incidents).enabled }}
{{- $byDefault := and (eq .Values.mode "node") .Values.rbac.create (not (include "poll-pipeline.watchNamespace" .)) }}
{{- if and (include "poll-pipeline.hasController" .) (kindIs "bool" $chosen | ternary $chosen $byDefault) }}true{{ end -}}
{{- end }}

{{/*
The metadata of a cluster-wide object that all releases share, or nothing if another release or a person has
made it. It outlives the release: with the definition, every incident would go. Takes `root`, and the object's
`apiVersion`, `kind` and `name`.
*/}}
{{- define "poll-pipeline.sharedMetadata" -}}
{{- $found := lookup .apiVersion .kind "" .name }}
{{- $marks := dig "metadata" "annotations" dict $found }}
{{- $named := eq (get $marks "meta.helm.sh/release-name") .root.Release.Name }}
{{- $placed := eq (get $marks "meta.helm.sh/release-namespace") .root.Release.Namespace }}
{{- if or (not $found) (and $named $placed) -}}
name: {{ .name }}
annotations:
  helm.sh/resource-policy: keep
  argocd.argoproj.io/sync-options: Delete=false,Prune=false
{{- end }}
{{- end }}

{{- if and (.Values.incidents).enabled (not (include "poll-pipeline.hasController" .)) }}
{{- fail "incidents.enabled needs the controller, which needs controller.enabled and the mode node or exec" }}
{{- end }}

{{- if include "poll-pipeline.keepsIncidents" . }}
{{- with include "poll-pipeline.sharedMetadata" (dict "root" . "apiVersion" "apiextensions.k8s.io/v1" "kind" "CustomResourceDefinition" "name" "incidents.poll-pipeline.io") }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  {{- . | nindent 2 }}
spec:
  group: poll-pipeline.io
  scope: Namespaced
  names: {kind: Incident, plural: incidents, singular: incident}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        # No field is listed, so that releases of different versions can share the definition.
        openAPIV3Schema:
          type: object
          description: One stall or death of a training job. `poll-pipeline incidents NAME` shows it.
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status: {type: object, x-kubernetes-preserve-unknown-fields: true}
      additionalPrinterColumns:
        - {name: Cause, type: string, jsonPath: .spec.cause}
        - {name: Culprit, type: string, jsonPath: .spec.culprit}
        - {name: GPU-Hours, type: number, jsonPath: .spec.gpu_hours}
        - {name: Ending, type: string, jsonPath: .spec.ending}
        - {name: Found, type: date, jsonPath: .spec.found_at}
        - {name: Owner, type: string, jsonPath: .spec.owner, priority: 1}
        - {name: Node, type: string, jsonPath: .spec.node, priority: 1}
{{- end }}
{{- with include "poll-pipeline.sharedMetadata" (dict "root" . "apiVersion" "apiextensions.k8s.io/v1" "kind" "CustomResourceDefinition" "name" "gpubills.poll-pipeline.io") }}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  {{- . | nindent 2 }}
spec:
  group: poll-pipeline.io
  scope: Namespaced
  names: {kind: GpuBill, plural: gpubills, singular: gpubill}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          description: The GPU time that a namespace held and lost on one day. `poll-pipeline incidents` totals it.
          required: [spec]
          properties:
            spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
{{- end }}
{{- if .Values.rbac.create }}
{{- range $resource := list "incidents" "gpubills" }}
{{- with include "poll-pipeline.sharedMetadata" (dict "root" $ "apiVersion" "rbac.authorization.k8s.io/v1" "kind" "ClusterRole" "name" (print "poll-pipeline-view-" $resource)) }}
---
# Incidents hold stacks, so they are for those who may get the namespace's pods and logs: view, edit and admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- . | nindent 2 }}
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - {apiGroups: [poll-pipeline.io], resources: [{{ $resource }}], verbs: [get, list, watch]}
{{- end }}
{{- end }}
{{- $rules := "- {apiGroups: [poll-pipeline.io], resources: [incidents, gpubills], verbs: [list, create, patch, delete]}" }}
{{- $accounts := list (include "poll-pipeline.controllerAccountName" .) }}
{{ include "poll-pipeline.grant" (dict "root" . "accounts" $accounts "suffix" "controller-incidents" "rules" $rules "namespace" (include "poll-pipeline.watchNamespace" .)) }}
{{- end }}
{{- end }}
