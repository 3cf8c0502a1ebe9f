{{- /* The rules of webhook/guard/operator.py that deny, in CEL. A test holds the two to the same answers. */}}
{{- if .Values.staleWritePolicy.enabled }}
{{- $tables := .Files.Get "tables.json" | fromJson }}
{{- $managers := without (keys $tables.accounts | sortAlpha) "operator" }}
{{- $enforced := include "gpuwarden.rulesAt" (list . "enforce" $tables.staleWriteRuleIds) | fromJsonArray }}
{{- $warned := include "gpuwarden.rulesAt" (list . "warn" $tables.staleWriteRuleIds) | fromJsonArray }}
{{- $warnedOutside := ternary list $enforced (empty .Values.enforceOn) }}
{{- /* A binding has one action, so rules that only warn get a policy of their own. */}}
{{- range $action, $suffix := dict "enforce" "stale-writes" "warn" "stale-writes-warn" }}
{{- $spared := ternary $warnedOutside list (eq $action "warn") }}
{{- with $rules := ternary (concat $warned $warnedOutside) $enforced (eq $action "warn") }}
{{- $name := printf "%s-%s" (include "gpuwarden.fullname" $) $suffix }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwarden.labels" $ | nindent 4 }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes]
    {{- with $.Values.nodeWebhooks.nodeSelector }}
    objectSelector:
      matchLabels:
        {{- toYaml . | nindent 8 }}
    {{- end }}
  {{- /* Past its conditions, a policy converts both objects three more times. So only a stale write gets past. */}}
  matchConditions:
    - name: a-stale-write-of-the-operator
      expression: |-
        {{ include "gpuwarden.cel.isWriter" (list $ (list "operator")) }} &&
        !{{ include "gpuwarden.cel.isWriter" (list $ $managers) }} &&
        {{- include "gpuwarden.cel.labelsMeet" (list $ "isStale" "''") | nindent 8 }}
  variables:
    - name: live
      expression: oldObject.metadata.?labels.orValue({})
    - name: sent
      expression: object.metadata.?labels.orValue({})
    - name: overwritten
      expression: |-
        variables.sent.filter(k, k.matches('^nvidia[.]com/(gpu[.]deploy[.]|mig[.]config$)') &&
          k in variables.live && variables.live[k] != variables.sent[k] &&
          variables.live[k] != '' && variables.sent[k] != '')
    - name: state
      expression: variables.live[?'nvidia.com/gpu-driver-upgrade-state'].orValue('')
  validations:
    {{- if has "operator-stale-overwrite" $rules }}
    - expression: |-
        {{- if has "operator-stale-overwrite" $spared }}
        {{ include "gpuwarden.cel.isInsideEnforceOn" $ }} ||
        {{- end }}
        size(variables.overwritten) == 0
      messageExpression: |-
        '[operator-stale-overwrite] ' + variables.overwritten[0] + ' is "' + variables.live[variables.overwritten[0]] +
        '", so "' + variables.sent[variables.overwritten[0]] + '" comes from a stale read; read the node again'
    {{- end }}
    {{- if has "operator-stale-upgrade" $rules }}
    - expression: |-
        {{- if has "operator-stale-upgrade" $spared }}
        {{ include "gpuwarden.cel.isInsideEnforceOn" $ }} ||
        {{- end }}
        variables.sent[?'nvidia.com/gpu-driver-upgrade-state'].orValue('') != 'upgrade-required' ||
        variables.state in {{ append $tables.statesBeforeUpgrade "upgrade-required" | toJson }}
      messageExpression: |-
        '[operator-stale-upgrade] nvidia.com/gpu-driver-upgrade-state is "' + variables.state +
        '", so "upgrade-required" comes from a stale read; read the node again'
    {{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwarden.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [{{ ternary "Deny" "Warn" (eq $action "enforce") }}, Audit]
  {{- if eq $action "enforce" }}
  {{- include "gpuwarden.onlyInsideEnforceOn" $ | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
