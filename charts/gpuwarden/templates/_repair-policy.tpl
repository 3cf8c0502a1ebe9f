{{/* The ids of the rules that the repair policy enforces, as JSON. */}}
{{- define "gpuwarden.repairPolicy.rules" -}}
{{- include "gpuwarden.rulesAt" (list . "enforce" (.Files.Get "tables.json" | fromJson).repairRuleIds) -}}
{{- end -}}

{{/* The repair policy's apiVersion, or nothing if it is off or has no rule to enforce. This is all that the chart
asks a cluster. `auto` never takes v1beta1: once that API is switched off, Helm cannot upgrade a release that has it. */}}
{{- define "gpuwarden.repairPolicy.apiVersion" -}}
{{- $enabled := (.Values.repairPolicy | default dict).enabled | toString -}}
{{- if and (ne $enabled "false") (include "gpuwarden.repairPolicy.rules" . | fromJsonArray) -}}
{{- $isStable := .Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" -}}
{{- if or (eq $enabled "true") (and $isStable .Values.webhook.enabled .Values.nodeWebhooks.guard) -}}
admissionregistration.k8s.io/{{ ternary "v1" "v1beta1" $isStable }}
{{- end -}}
{{- end -}}
{{- end -}}
