{{- if and .Values.webhook.enabled .Values.nodeWebhooks.policy }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ include "gpuwarden.fullname" . }}
  labels:
    {{- include "gpuwarden.labels" . | nindent 4 }}
  {{- include "gpuwarden.configurationAnnotations" . | nindent 2 }}
webhooks:
  - name: policy.gpuwarden.dev
    {{- include "gpuwarden.nodeWebhook" (list . "/validate/nodes" (list "nodes" "nodes/status") (include "gpuwarden.cel.callsPolicy" .)) | nindent 4 }}
{{- end }}
