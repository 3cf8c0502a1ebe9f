{{- /* RBAC can only let the controller patch the whole status of every node, with its labels and annotations.
This narrows it to a repair's record and request. */}}
{{- $controller := include "gpuwarden.controller" . | fromYaml }}
{{- if and $controller.enabled $controller.withdraws }}
{{- $labels := list }}
{{- range $key, $value := $controller.settings.repair.label }}
{{- $labels = append $labels (print $key "=" $value) }}
{{- end }}
{{- $account := include "gpuwarden.controllerName" . }}
{{- $name := print $account "-requests" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
    app.kubernetes.io/component: controller
spec:
  {{- /* Safe for everyone else: the match condition cannot fail, and nothing more is evaluated for them. */}}
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [nodes/status]
  matchConditions:
    - name: written-by-the-controller
      expression: {{ include "gpuwarden.cel.isAccount" (list . $account) }}
  variables:
    {{- range $variable, $field := dict "Labels" "metadata.?labels" "Annotations" "metadata.?annotations" "Status" "?status" }}
    - name: live{{ $variable }}
      expression: dyn(oldObject).{{ $field }}.orValue({})
    - name: sent{{ $variable }}
      expression: dyn(object).{{ $field }}.orValue({})
    - name: changed{{ $variable }}
      expression: |-
        variables.sent{{ $variable }}.filter(k,
          !(k in variables.live{{ $variable }}) || variables.live{{ $variable }}[k] != variables.sent{{ $variable }}[k]) +
        variables.live{{ $variable }}.filter(k, !(k in variables.sent{{ $variable }}))
    {{- end }}
    {{- range $side := list "live" "sent" }}
    - name: {{ $side }}Request
      expression: variables.{{ $side }}Status.?conditions.orValue([]).filter(c, c.type == 'GPURepairWanted')
    {{- end }}
    - name: asks
      expression: size(variables.sentRequest) > 0 && variables.sentRequest != variables.liveRequest
    - name: foreignLabels
      expression: |-
        variables.changedLabels.filter(k, !(
          (variables.asks && k + '=' + variables.sentLabels[?k].orValue('?') in {{ toJson $labels }}) ||
          (size(variables.sentRequest) == 0 &&
            k + '=' + variables.liveLabels[?k].orValue('?') in {{ toJson $labels }})))
  validations:
    {{- if eq $controller.modes.repair "enforce" }}
    - expression: |-
        !variables.asks || (
          !('gpuwarden.dev/hands-off' in variables.liveAnnotations) &&
          variables.liveStatus.?conditions.orValue([]).exists(c, c.type == 'GPUHealthy' && c.status == 'False') &&
          (dyn(oldObject).?spec.?unschedulable.orValue(false) || dyn(oldObject).?spec.?taints.orValue([])
            .exists(t, t.key == '{{ (.Files.Get "tables.json" | fromJson).taints.quarantine }}' && t.effect == 'NoSchedule')))
      reason: Forbidden
      message: the controller may ask for the repair only of a node that is failed, closed and not hands-off
    {{- else }}
    - expression: "!variables.asks"
      reason: Forbidden
      message: the controller may only withdraw a request, as repair is not enforced
    {{- end }}
    - expression: size(variables.foreignLabels) == 0
      reason: Forbidden
      messageExpression: "'the controller may not make this change to the label ' + variables.foreignLabels[0]"
    - expression: variables.changedAnnotations.all(k, k == 'gpuwarden.dev/repair')
      reason: Forbidden
      message: with a node's status, the controller may change only the annotation gpuwarden.dev/repair
    - expression: |-
        variables.changedStatus.all(k, k == 'conditions') &&
        variables.sentStatus.?conditions.orValue([]).filter(c, c.type != 'GPURepairWanted') ==
        variables.liveStatus.?conditions.orValue([]).filter(c, c.type != 'GPURepairWanted') &&
        dyn(object).metadata.?ownerReferences == dyn(oldObject).metadata.?ownerReferences &&
        dyn(object).metadata.?finalizers == dyn(oldObject).metadata.?finalizers
      reason: Forbidden
      message: of a node's status, the controller may change only the condition GPURepairWanted
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
    app.kubernetes.io/component: controller
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
