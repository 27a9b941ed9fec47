{{- if .Values.networkPolicy.enabled }}
{{- if eq .Values.mode "sidecar" }}
{{- fail "networkPolicy is not for sidecar mode: a policy on a sidecar's pod would cut off its trainer too" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "poll-pipeline.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "poll-pipeline.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: poll-pipeline
      from:
        - podSelector:
            matchLabels:
              {{- include "poll-pipeline.releaseLabels" . | nindent 14 }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
