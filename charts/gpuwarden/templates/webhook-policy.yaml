{{- /* RBAC can only let the webhook patch all of its two configurations, and create any Secret. With the first it
could have Secrets sent to itself, and with the second get the token of any account in its namespace. */}}

{{- /* CEL: two maps differ in this key at most. Takes (list A B KEY). */}}
{{- define "gpuwarden.cel.sameBut" -}}
{{- $a := first . }}{{ $b := index . 1 -}}
{{ $a }}.all(k, k == '{{ last . }}' || (k in {{ $b }} && {{ $a }}[k] == {{ $b }}[k])) &&
{{ $b }}.all(k, k == '{{ last . }}' || k in {{ $a }})
{{- end }}

{{- define "gpuwarden.policy.webhook" }}
{{- $name := include "gpuwarden.fullname" . }}
{{- /* Safe for everyone else: the match condition cannot fail, and nothing more is evaluated for them. */}}
failurePolicy: Fail
matchConstraints:
  {{- /* It spares the Secrets of other namespaces. An object outside all namespaces always matches. */}}
  namespaceSelector:
    matchLabels:
      kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
  resourceRules:
    - apiGroups: [admissionregistration.k8s.io]
      apiVersions: [v1]
      operations: [UPDATE]
      resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
      resourceNames: [{{ $name }}]
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [CREATE]
      resources: [secrets]
matchConditions:
  - name: written-by-the-webhook
    expression: {{ include "gpuwarden.cel.isAccount" (list . $name) }}
variables:
  - name: isSecret
    expression: request.resource.resource == 'secrets'
  - name: live
    expression: dyn(oldObject).?webhooks.orValue([])
  - name: sent
    expression: dyn(object).?webhooks.orValue([])
validations:
  {{- /* The type cannot be changed later. */}}
  - expression: "!variables.isSecret || (object.metadata.name == '{{ $name }}-ca' && dyn(object).type == 'Opaque')"
    reason: Forbidden
    message: the webhook may create only the Secret {{ $name }}-ca, of the type Opaque
  {{- /* A label or a finalizer could defeat the emergency switch. */}}
  - expression: |-
      variables.isSecret || ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(k,
        dyn(object).metadata[?k] == dyn(oldObject).metadata[?k])
    reason: Forbidden
    message: the webhook may not change a configuration's labels, annotations, owners or finalizers
  - expression: |-
      variables.isSecret || (
        variables.sent.map(hook, hook.name) == variables.live.map(hook, hook.name) &&
        variables.sent.all(sent, variables.live.exists(live,
          {{- include "gpuwarden.cel.sameBut" (list "sent" "live" "clientConfig") | nindent 10 }} &&
          {{- include "gpuwarden.cel.sameBut" (list "sent.clientConfig" "live.clientConfig" "caBundle") | nindent 10 }})))
    reason: Forbidden
    message: of its hooks, the webhook may change only caBundle
{{- end }}

{{- if and .Values.webhook.enabled (eq .Values.certificates.source "builtIn") }}
{{- include "gpuwarden.tokenPolicy" (list . (print (include "gpuwarden.fullname" .) "-webhook") (include "gpuwarden.policy.webhook" .)) }}
{{- end }}
