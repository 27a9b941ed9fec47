{{- /* RBAC can only grant a patch of a whole pod, image included, on every node. This narrows that to what we use. */}}
{{- if include "poll-pipeline.hasAdmissionPolicy" . }}
{{- $name := include "poll-pipeline.globalName" . }}
{{- $agent := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "poll-pipeline.serviceAccountName" .) }}
{{- $controller := printf "system:serviceaccount:%s:%s" .Release.Namespace (include "poll-pipeline.controllerAccountName" .) }}
{{- $byNode := eq .Values.mode "node" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "poll-pipeline.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods, pods/ephemeralcontainers], operations: [UPDATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: our-accounts
      expression: {{ printf "request.userInfo.username in %s" (list $agent $controller | toJson) | quote }}
  variables:
    # Pods and Leases share this policy, so neither's type fits every expression.
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - name: isAgent
      expression: {{ printf "request.userInfo.username == %q" $agent | quote }}
    - name: isPod
      expression: request.resource.resource == 'pods'
    - name: isEphemeral
      expression: request.?subResource.orValue('') == 'ephemeralcontainers'
    - name: annotation
      expression: "variables.isAgent ? 'poll-pipeline/verdict' : 'poll-pipeline/gang-verdict'"
    - name: newAnnotations
      expression: variables.new.metadata.?annotations.orValue({})
    - name: oldAnnotations
      expression: variables.old.metadata.?annotations.orValue({})
    {{- if $byNode }}
    # The API server vouches for this in a token that is bound to a pod. Any other token has no node.
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    # As DaemonOptions.lease spells it.
    - name: agentPlace
      expression: variables.node.findAll('[a-z0-9]+').join('-').find('^.{0,63}')
    {{- else }}
    - {name: agentPlace, expression: "'exec'"}
    {{- end }}
  validations:
    - message: poll-pipeline may change only a pod's annotations
      reason: Forbidden
      expression: >-
        !variables.isPod || variables.isEphemeral || variables.new.spec == variables.old.spec
        && ['labels', 'ownerReferences', 'finalizers', 'generateName'].all(field,
          variables.new.metadata[?field] == variables.old.metadata[?field])
    - messageExpression: "'this account may change only the annotation ' + variables.annotation"
      reason: Forbidden
      expression: >-
        !variables.isPod || [variables.newAnnotations, variables.oldAnnotations].all(side, side.all(key,
          key == variables.annotation || variables.newAnnotations[?key] == variables.oldAnnotations[?key]
          || variables.isAgent && key == 'poll-pipeline/explain' && variables.oldAnnotations[?key] == optional.of('requested')))
    {{- if $byNode }}
    - message: a node agent may change only the pods of its own node
      reason: Forbidden
      expression: >-
        !variables.isPod || !variables.isAgent || variables.old.spec.?nodeName == optional.of(variables.node)
    {{- end }}
    - message: an ephemeral container must have settings.ephemeral_image, no volume, and no new power but to read stacks
      reason: Forbidden
      expression: >-
        !variables.isEphemeral || variables.new.spec.?ephemeralContainers.orValue([]).all(added,
          added in variables.old.spec.?ephemeralContainers.orValue([])
          || added.image == {{ .Values.settings.ephemeral_image | default "" | toString | toJson }}
          && ['volumeMounts', 'volumeDevices', 'env', 'envFrom'].all(field, !(field in added))
          && (variables.old.spec.containers + variables.old.spec.?initContainers.orValue([])).exists(target,
            target.name == added.?targetContainerName.orValue('')
            && (!added.?securityContext.?privileged.orValue(false) || target.?securityContext.?privileged.orValue(false))
            && added.?securityContext.?capabilities.?add.orValue([]).all(capability,
              capability in ['SYS_PTRACE', 'DAC_READ_SEARCH']
              || capability in target.?securityContext.?capabilities.?add.orValue([]))))
    # Any agent clears away the Leases of nodes that have gone. A policy has no clock to tell those by.
    - message: poll-pipeline may write only its own Lease, and delete only an agent's
      reason: Forbidden
      expression: >-
        variables.isPod || (request.operation == 'DELETE'
          ? 'poll-pipeline/agent' in variables.old.metadata.?labels.orValue({})
          : variables.new.metadata.name.matches(
            '^poll-pipeline-' + (variables.isAgent ? variables.agentPlace : 'controller') + '-[0-9a-f]{8}$')
            || !variables.isAgent && variables.new.metadata.name == 'poll-pipeline-controller-keys')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "poll-pipeline.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
