{{- /*
Makes nothing. It refuses what values.schema.json cannot, so that a bad value fails the install and not the pods.
helm/generate_schema.py writes limits.json.
*/}}

{{/* The seconds in a duration that the schema has passed. */}}
{{- define "poll-pipeline.seconds" -}}
{{- $units := dict "" 1 "ms" 0.001 "s" 1 "m" 60 "min" 60 "h" 3600 "d" 86400 }}
{{- $seconds := 0.0 }}
{{- range regexFindAll `[0-9.]+[a-z]*` (nospace .) -1 }}
{{- $seconds = regexFind `[a-z]+` . | get $units | mulf (regexFind `[0-9.]+` .) | addf $seconds }}
{{- end }}
{{- $seconds }}
{{- end }}

{{/* Takes the `name` of a value, its `limit`, and the `text` of the value or of one of its items. */}}
{{- define "poll-pipeline.checkLimit" -}}
{{- $kind := .limit.kind }}
{{- if has $kind (list "duration" "number") }}
  {{- $size := eq $kind "duration" | ternary (include "poll-pipeline.seconds" .text) (trim .text | replace "_" "") | float64 }}
  {{- $words := dict "minimum" "at least" "exclusiveMinimum" "above" "maximum" "at most" "exclusiveMaximum" "below" }}
  {{- range $bound, $edge := omit .limit "kind" "shape" }}
    {{- $holds := dict "minimum" (ge $size $edge) "exclusiveMinimum" (gt $size $edge) "maximum" (le $size $edge) "exclusiveMaximum" (lt $size $edge) }}
    {{- if not (get $holds $bound) }}
      {{- fail (printf "%s must be %s %v%s, and %q is not" $.name (get $words $bound) $edge (eq $kind "duration" | ternary " s" "") $.text) }}
    {{- end }}
  {{- end }}
{{- else if eq $kind "globs" }}
  {{- if and (not (hasPrefix "[" (trim .text))) (regexMatch `\{[^{}\n]*[^{}\s],` .text) }}
    {{- fail (printf "%s: a glob has no {a,b}; list each one" .name) }}
  {{- end }}
{{- else }}
  {{- /* Go has RE2's syntax. regexMatch is false for a broken pattern, and the added | matches for any other. */}}
  {{- if not (and .text (regexMatch (print "|" .text) "")) }}
    {{- fail (printf "%s: %q is not an RE2 regular expression" .name .text) }}
  {{- end }}
  {{- $line := regexReplaceAll `[\r\n]+$` .text "" }}
  {{- if and (eq $kind "linePattern") (or (regexMatch `[\r\n]` $line) (regexMatch $line "")) }}
    {{- fail (printf "%s: %q spans lines, or matches even an empty line" .name .text) }}
  {{- end }}
{{- end }}
{{- end }}

{{- $values := .Values | toJson | fromJson }}
{{- range $name, $limit := .Files.Get "limits.json" | fromJson }}
  {{- $value := $values }}
  {{- range splitList "." $name }}{{ $value = get ($value | default dict) . }}{{ end }}
  {{- $text := include "poll-pipeline.text" $value }}
  {{- $items := list }}
  {{- if not $text }}
  {{- else if not $limit.shape }}
    {{- $items = list $text }}
  {{- else if eq $limit.shape "list" }}
    {{- /* As JSON, or else one on each line. */}}
    {{- $isJson := regexMatch `^\s*\[\s*("(\\.|[^"\\])*"\s*,?\s*)*\]\s*$` $text }}
    {{- $items = $isJson | ternary (fromJsonArray $text) (regexFindAll `.*\S.*` $text -1) }}
  {{- else }}
    {{- /* As JSON, or else as NAME=VALUE items. */}}
    {{- $items = hasPrefix "{" (trim $text) | ternary (values (fromJson $text)) (regexFindAll `=[^,\n"]*` $text -1) }}
  {{- end }}
  {{- range $items }}
    {{- include "poll-pipeline.checkLimit" (dict "name" $name "limit" $limit "text" (include "poll-pipeline.text" .)) }}
  {{- end }}
{{- end }}

{{- /* The rules of Settings._consistent. The pods get each value as text, so 0 and false are set too. */}}
{{- $texts := dict }}
{{- range $name, $value := .Values.settings }}
  {{- $_ := set $texts $name (include "poll-pipeline.text" $value) }}
{{- end }}
{{- with $texts }}
  {{- $lowest := .cpu_floor_min | default "0.05" | trim | replace "_" "" | float64 }}
  {{- if gt $lowest (.cpu_floor_max | default "0.5" | trim | replace "_" "" | float64) }}
    {{- fail "settings.cpu_floor_min is above settings.cpu_floor_max" }}
  {{- end }}
  {{- if and .pid_file .match }}
    {{- fail "settings.pid_file and settings.match both name the main process; give one" }}
  {{- end }}
  {{- with .phase_pattern }}
    {{- /* Without quoted text, escapes, classes and (?flags, each bracket that is left opens a group. */}}
    {{- $bare := regexReplaceAll `\\Q.*?(\\E|$)|\\.|\[\^?\]?(\\.|\[:\^?\w+:\]|[^\]])*\]|\(\?[^P<]` . "" }}
    {{- if ne (len (regexFindAll `\(` $bare -1)) 1 }}
      {{- fail "settings.phase_pattern needs exactly one group, around the phase's name" }}
    {{- end }}
  {{- end }}
  {{- if eq (regexFindAll `[a-z]+` (.signals_off | default "") -1 | uniq | len) 6 }}
    {{- fail "settings.signals_off leaves no signal to judge by" }}
  {{- end }}
{{- end }}

{{- if kindIs "slice" ($values.settings).webhook_routes }}
  {{- $chosen := regexFindAll `[^\s,"\[\]]+` (get $texts "pod_labels") -1 }}
  {{- $names := dict }}
  {{- range $route := $values.settings.webhook_routes }}
    {{- if hasKey $names .name }}
      {{- fail (printf "two of settings.webhook_routes are named %s" .name) }}
    {{- else if not (or .namespaces .labels) }}
      {{- fail (printf "settings.webhook_routes: give %s namespaces or labels" .name) }}
    {{- end }}
    {{- $_ := set $names .name true }}
    {{- range $label, $_ := kindIs "map" .labels | ternary .labels dict }}
      {{- if not (has $label $chosen) }}
        {{- fail (printf "settings.webhook_routes: %s asks for the label %s; add it to settings.pod_labels" $route.name $label) }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- /* Root with either capability can read python-private, which then hides nothing until the sidecar has started. */}}
{{- $hasWebhook := or (include "poll-pipeline.secretSettings" .) (regexMatch `(?i)POLL_PIPELINE_WEBHOOK_(URL|SECRET|ROUTES)` (toJson .Values.env)) }}
{{- if and (eq .Values.mode "sidecar") $hasWebhook }}
  {{- $context := mergeOverwrite (include "poll-pipeline.restricted" . | fromYaml) .Values.securityContext }}
  {{- $added := toJson ($context.capabilities).add | upper }}
  {{- $keepsDefaults := not (has "ALL" (($context.capabilities).drop | default list)) }}
  {{- if and (not $context.runAsNonRoot) (or $keepsDefaults (regexMatch `DAC_` $added)) (not (regexMatch `SYS_PTRACE|"ALL"` $added)) }}
    {{- fail "a root trainer could read the webhook's URL and secret while this sidecar starts; set securityContext.capabilities to {drop: [ALL], add: [SYS_PTRACE, DAC_READ_SEARCH]}" }}
  {{- end }}
{{- end }}

{{- if eq (toString .Values.enabled) "false" }}
  {{- fail (printf "enabled=false takes effect only if the parent chart's dependency has `condition: %s.enabled`" .Chart.Name) }}
{{- end }}
