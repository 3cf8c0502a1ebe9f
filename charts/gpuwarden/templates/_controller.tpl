{{- define "gpuwarden.controllerName" -}}
{{ include "gpuwarden.fullname" . }}-controller
{{- end -}}

{{/* The controller's values, as YAML. With --reuse-values any of them may be absent, so the defaults stand here
too. `enabled` is resolved, and `modes` holds the mode in force for each feature. */}}
{{- define "gpuwarden.controller" -}}
{{- $given := .Values.controller | default dict -}}
{{- $values := dict "enabled" .Values.webhook.enabled "replicas" 1 "port" 9442 "resources" (dict
  "requests" (dict "cpu" "50m" "memory" "128Mi") "limits" (dict "memory" "1Gi")) -}}
{{- range $key, $value := $given -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $_ := set $values $key $value -}}
{{- end -}}
{{- end -}}
{{- $modes := dict -}}
{{- $settings := dict -}}
{{- range $feature := (.Files.Get "tables.json" | fromJson).features -}}
{{- $section := get $given $feature | default dict | deepCopy -}}
{{- /* YAML reads a bare `off` as false. */ -}}
{{- $mode := dig "mode" "report" $section | default "off" -}}
{{- $_ := set $settings $feature (set $section "mode" $mode) -}}
{{- $_ := set $modes $feature (ternary "report" $mode (and (eq $mode "enforce") (not (empty $.Values.trial)))) -}}
{{- end -}}
{{- $_ := set $values "modes" $modes -}}
{{- /* A request for a reboot may still stand once repair is no longer enforced, or a trial has begun. */ -}}
{{- $_ := set $values "withdraws" (or (eq $modes.quarantine "enforce") (eq $settings.repair.mode "enforce")) -}}
{{- toYaml (set $values "settings" $settings) -}}
{{- end -}}

{{/* What `audit`, `doctor` and `cleanup` read from its Deployment and its pods. */}}
{{- define "gpuwarden.controllerModeLabels" -}}
{{- $labels := dict -}}
{{- range $feature, $mode := .modes -}}
{{- $_ := set $labels (print "gpuwarden.dev/" $feature) $mode -}}
{{- end -}}
{{- toYaml $labels -}}
{{- end -}}

{{/* Not empty if the controller keeps this record. Takes (list $ KEY), for a key of `recording`. */}}
{{- define "gpuwarden.controllerRecords" -}}
{{- $isOff := eq (toString (get ((first .).Values.recording | default dict) (last .))) "false" -}}
{{- if not $isOff }}{{ include "gpuwarden.isEnabled" (list (first .) "controller") }}{{ end -}}
{{- end -}}

{{/* The names of the ConfigMaps of its history, as JSON. */}}
{{- define "gpuwarden.historyMaps" -}}
{{- $names := list -}}
{{- range until 32 }}{{ $names = append $names (printf "gpuwarden-episodes-%02d" .) }}{{ end -}}
{{- range until 14 }}{{ $names = append $names (printf "gpuwarden-hours-%02d" .) }}{{ end -}}
{{- toJson (append $names "gpuwarden-acts") -}}
{{- end -}}

{{/* A pod's affinity that prefers the nodes without GPUs. */}}
{{- define "gpuwarden.awayFromGpus" -}}
nodeAffinity:
  preferredDuringSchedulingIgnoredDuringExecution:
    - weight: 100
      preference:
        matchExpressions:
          {{- range include "gpuwarden.gpuNodeLabels" . | fromYamlArray }}
          - {key: {{ . }}, operator: NotIn, values: ["true"]}
          {{- end }}
{{- end -}}

{{/* Not empty if this component is installed. Takes (list $ COMPONENT). */}}
{{- define "gpuwarden.isEnabled" -}}
{{- $values := merge (dict "controller" (include "gpuwarden.controller" (first .) | fromYaml)) (pick (first .).Values "agent" "webhook") -}}
{{- ternary "true" "" (get $values (last .)).enabled -}}
{{- end -}}
