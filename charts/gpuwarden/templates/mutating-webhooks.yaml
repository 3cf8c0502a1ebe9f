{{- $isOperandContainer := include "gpuwarden.cel.isOperandContainer" . }}
{{- $preflight := include "gpuwarden.injects" (list . "inject-preflight") }}
{{- if and .Values.webhook.enabled (or .Values.nodeWebhooks.guard $isOperandContainer $preflight) }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ include "gpuwarden.fullname" . }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
  {{- include "gpuwarden.configurationAnnotations" . | nindent 2 }}
webhooks:
  {{- if .Values.nodeWebhooks.guard }}
  - name: guard.gpuwarden.dev
    {{- /* NVIDIA's accounts have no right to nodes/status, and a rule that matches costs every heartbeat. */}}
    {{- include "gpuwarden.nodeWebhook" (list . "/mutate/nodes" (list "nodes") (include "gpuwarden.cel.callsGuard" .)) | nindent 4 }}
  {{- end }}
  {{- if $isOperandContainer }}
  - name: operands.gpuwarden.dev
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: {{ include "gpuwarden.operandNamespaces" . }}
    {{- include "gpuwarden.podWebhook" (list . $isOperandContainer) | nindent 4 }}
  {{- end }}
  {{- if $preflight }}
  - name: preflight.gpuwarden.dev
    namespaceSelector:
      matchLabels:
        gpuwarden.dev/preflight: enabled
    {{- include "gpuwarden.podWebhook" (list . (include "gpuwarden.cel.asksForGpu" .) (include "gpuwarden.cel.hasClaim" .)) | nindent 4 }}
      {{- if $isOperandContainer }}
      {{- /* The hook above has had such a pod, and in a trial a second review would count it again. */}}
      - name: not-an-operand
        expression: |-
          !(request.namespace in {{ include "gpuwarden.operandNamespaces" . }}) ||
          !(object.spec.?initContainers.orValue([]) + object.spec.?containers.orValue([])).exists(c,
            {{- $isOperandContainer | nindent 12 }})
      {{- end }}
  {{- end }}
{{- end }}
