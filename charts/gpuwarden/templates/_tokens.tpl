{{/* CEL: the requester is this account of ours. It cannot fail. Takes (list $ ACCOUNT). */}}
{{- define "gpuwarden.cel.isAccount" -}}
request.userInfo.?username.orValue('') == 'system:serviceaccount:{{ (first .).Release.Namespace }}:{{ last . }}'
{{- end -}}

{{/* CEL: the node of the pod that the requester's token is bound to, or ''. */}}
{{- define "gpuwarden.cel.tokensNode" -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
{{- end -}}

{{/* A policy that narrows a token of ours, and its binding. The emergency switch must spare both, and it selects by
the name label, so theirs is another. Takes (list $ NAME SPEC). */}}
{{- define "gpuwarden.tokenPolicy" -}}
{{- $name := index . 1 -}}
{{- $labels := set (include "gpuwarden.labels" (first .) | fromYaml) "app.kubernetes.io/name" "gpuwarden-tokens" -}}
{{- $binding := dict "policyName" $name "validationActions" (list "Deny") | toYaml -}}
{{- range $kind, $spec := dict "ValidatingAdmissionPolicy" (last .) "ValidatingAdmissionPolicyBinding" $binding }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- $spec | trim | nindent 2 }}
{{- end }}
{{- end -}}
