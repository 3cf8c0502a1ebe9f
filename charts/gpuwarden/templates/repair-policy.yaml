{{- /* The guard's repairs inside the API server. Their CEL is in _generated.tpl. */}}
{{- with $apiVersion := include "gpuwarden.repairPolicy.apiVersion" . }}
{{- $name := printf "%s-repairs" (include "gpuwarden.fullname" $) }}
{{- $tables := $.Files.Get "tables.json" | fromJson }}
{{- $isProbe := include "gpuwarden.cel.isRepairProbe" $ }}
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwarden.labels" $ | nindent 4 }}
spec:
  failurePolicy: Ignore
  reinvocationPolicy: Never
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
  matchConditions:
    - name: a-guarded-write-may-need-repair
      expression: |-
        {{ include "gpuwarden.cel.isGuardedWriter" $ }} &&
        {{- include "gpuwarden.cel.labelsMeet" (list $ "mayNeedRepair" (include "gpuwarden.cel.ownPause" $)) | nindent 8 }} ||
        {{ $isProbe }}
  variables:
    - name: own
      expression: |-
        // The writer's pause, or '' for the operator. The dry run of `gpuwarden doctor` passes for a manager's.
        {{ $isProbe }} ? '{{ (first $tables.managers).pause }}' :
        {{- include "gpuwarden.cel.ownPause" $ | nindent 8 }}
    - name: enforced
      expression: |-
        // The rules whose action is `enforce`. The webhook warns for the others.
        {{ $isProbe }} ? {{ toJson $tables.repairRuleIds }} :
        {{ include "gpuwarden.repairPolicy.rules" $ }}
    {{- include "gpuwarden.cel.repairVariables" $ | nindent 4 }}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: |-
          size(variables.repaired) == 0 && !variables.keepsCordon ? [] :
          {{- include "gpuwarden.cel.cordonPatch" $ | nindent 10 }} +
          {{- include "gpuwarden.cel.repairPatch" $ | nindent 10 }}
          {{- /* Without the guard, nothing would remove a trace. */}}
          {{- if and $.Values.webhook.enabled $.Values.nodeWebhooks.guard }} +
          {{- include "gpuwarden.cel.tracePatch" $ | nindent 10 }}
          {{- end }}
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwarden.labels" $ | nindent 4 }}
spec:
  policyName: {{ $name }}
  {{- include "gpuwarden.onlyInsideEnforceOn" $ | nindent 2 }}
{{- end }}
