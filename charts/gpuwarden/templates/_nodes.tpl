{{/* CEL: the requester is one of these kinds of writer. Takes (list $ KINDS). */}}
{{- define "gpuwarden.cel.isWriter" -}}
{{- $root := first . -}}
{{- $accounts := ($root.Files.Get "tables.json" | fromJson).accounts -}}
{{- $patterns := list -}}
{{- range last . -}}
{{- range concat (get $accounts .) (get ($root.Values.writers | default dict) . | default list) -}}
{{- $patterns = append $patterns (. | replace "." "[.]" | replace "*" ".*") -}}
{{- end -}}
{{- end -}}
request.userInfo.username.matches('^system:serviceaccount:{{ $root.Values.operatorNamespace }}:({{ join "|" $patterns }})$')
{{- end -}}

{{- define "gpuwarden.cel.isGuardedWriter" -}}
{{- include "gpuwarden.cel.isWriter" (list . (keys (.Files.Get "tables.json" | fromJson).accounts | sortAlpha)) -}}
{{- end -}}

{{/* CEL: the pause of the requester, or '' if it is no node manager. */}}
{{- define "gpuwarden.cel.ownPause" -}}
{{- range (.Files.Get "tables.json" | fromJson).managers -}}
{{ include "gpuwarden.cel.isWriter" (list $ (list .writer)) }} ? '{{ .pause }}' :
{{ end -}}
''
{{- end -}}

{{/* CEL: the request's labels meet a condition of _generated.tpl. Takes (list $ NAME CEL-FOR-own). */}}
{{- define "gpuwarden.cel.labelsMeet" -}}
[oldObject.metadata.?labels.orValue({})].exists(live, [object.metadata.?labels.orValue({})].exists(sent,
  [{{ last . | indent 4 | trim }}].exists(own,
    {{- include (print "gpuwarden.cel." (index . 1)) (first .) | nindent 4 }})))
{{- end -}}

{{/* CEL: `gpuwarden doctor` probes the guard. Any request that is no dry run pays for one field. */}}
{{- define "gpuwarden.cel.isGuardProbe" -}}
request.dryRun && object.metadata.?labels[?'nvidia.com/gpuwarden-probe'].orValue('') == 'mutate-nodes'
{{- end -}}

{{/* CEL: the request changes a nvidia.com/ label. The first comparison spares a heartbeat both loops. */}}
{{- define "gpuwarden.cel.changesNvidiaLabel" -}}
{{- $sent := "object.metadata.?labels.orValue({})" -}}
{{- $live := "oldObject.metadata.?labels.orValue({})" -}}
{{ $sent }} != {{ $live }} && (
  {{ $sent }}.exists(k, k.startsWith('nvidia.com/') &&
    (!(k in {{ $live }}) || oldObject.metadata.labels[k] != object.metadata.labels[k])) ||
  {{ $live }}.exists(k, k.startsWith('nvidia.com/') && !(k in {{ $sent }})))
{{- end -}}

{{/* Those of these label rules that have this action, as JSON. Takes (list $ ACTION IDS). */}}
{{- define "gpuwarden.rulesAt" -}}
{{- $values := (first .).Values -}}
{{- $found := list -}}
{{- range $id := last . -}}
{{- /* YAML reads a bare `off` as false. */ -}}
{{- $action := dig $id "enforce" ($values.rules | default dict) | default "off" -}}
{{- if not (has $action (list "enforce" "warn" "off")) -}}
{{- fail (printf "rules: %s takes enforce, warn or off; %s is only for the policy's rules" $id $action) -}}
{{- end -}}
{{- if eq (index $ 1) (ternary "warn" $action (and $values.trial (eq $action "enforce"))) -}}
{{- $found = append $found $id -}}
{{- end -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}

{{/* For the spec of a binding that enforces. */}}
{{- define "gpuwarden.onlyInsideEnforceOn" -}}
{{- with .Values.enforceOn -}}
matchResources:
  objectSelector:
    matchLabels:
      {{- toYaml . | nindent 6 }}
{{- end -}}
{{- end -}}

{{/* CEL over the variables `live` and `sent`: what that selector matches. No selector can say the opposite. */}}
{{- define "gpuwarden.cel.isInsideEnforceOn" -}}
{{- $tests := list -}}
{{- range $key, $value := .Values.enforceOn -}}
{{- $tests = append $tests (printf "side[?%s] == optional.of(%s)" (toJson $key) (toJson $value)) -}}
{{- end -}}
[variables.live, variables.sent].exists(side, {{ join " && " $tests }})
{{- end -}}

{{/* CEL: the guard has something to say. The repair policy may have left no label changed. */}}
{{- define "gpuwarden.cel.callsGuard" -}}
{{ include "gpuwarden.cel.isGuardedWriter" . }} && (
  {{- include "gpuwarden.cel.hasNewTrace" . | nindent 2 }} ||
  {{- include "gpuwarden.cel.labelsMeet" (list . "guardHasASay" (include "gpuwarden.cel.ownPause" .)) | nindent 2 }}) ||
{{ include "gpuwarden.cel.isGuardProbe" . }}
{{- end -}}

{{- define "gpuwarden.cel.callsPolicy" -}}
!{{ include "gpuwarden.cel.isGuardedWriter" . }} &&
{{ include "gpuwarden.cel.changesNvidiaLabel" . }}
{{- end -}}

{{/* What both Node webhooks share. Takes (list $ PATH RESOURCES CONDITION). */}}
{{- define "gpuwarden.nodeWebhook" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
{{- /* A review can leave an Event or a count. */}}
sideEffects: NoneOnDryRun
failurePolicy: {{ $root.Values.nodeWebhooks.failurePolicy }}
timeoutSeconds: {{ $root.Values.nodeWebhooks.timeoutSeconds }}
clientConfig:
  {{- include "gpuwarden.clientConfig" (list $root (index . 1)) | nindent 2 }}
rules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [UPDATE]
    resources: {{ index . 2 | toJson }}
    scope: Cluster
{{- with $root.Values.nodeWebhooks.nodeSelector }}
objectSelector:
  matchLabels:
    {{- toYaml . | nindent 4 }}
{{- end }}
{{- /* One expression, because the API server evaluates every condition even after one is false. */}}
matchConditions:
  - name: writer-changes-an-nvidia-label
    expression: |-
      {{- last . | nindent 6 }}
{{- end -}}
