{{/* Not empty unless this injection is off. Takes (list $ ID). */}}
{{- define "gpuwarden.injects" -}}
{{- if ne (get (include "gpuwarden.actions" (first .) | fromYaml) (last .)) "off" }}true{{ end -}}
{{- end -}}

{{- define "gpuwarden.operandNamespaces" -}}
{{- prepend (.Values.injection.extraNamespaces | default list) .Values.operatorNamespace | uniq | toJson -}}
{{- end -}}

{{/* CEL: the container `c` may be one that an operand injection changes. Empty when they are all off.
webhook/inject/hook.py must know the same marks. */}}
{{- define "gpuwarden.cel.isOperandContainer" -}}
{{- $runs := "(c.?command.orValue([]) + c.?args.orValue([])).exists(word, word.contains('%s'))" -}}
{{- $tests := list -}}
{{- if include "gpuwarden.injects" (list . "inject-vgpu-validator") -}}
{{- $tests = append $tests (printf $runs "vgpu-manager-ready") -}}
{{- end -}}
{{- if include "gpuwarden.injects" (list . "inject-plugin-validator") -}}
{{- $tests = append $tests "c.?env.orValue([]).exists(v, v.name == 'COMPONENT' && v.?value.orValue('') == 'plugin')" -}}
{{- end -}}
{{- if include "gpuwarden.injects" (list . "inject-config-sync") -}}
{{- $tests = append $tests (printf $runs "config-manager") -}}
{{- end -}}
{{- join " ||\n" $tests -}}
{{- end -}}

{{/* CEL: the container `c` asks for a GPU, or for a DRA device class that may hold GPUs. Kubernetes refuses a
request for one without a limit. */}}
{{- define "gpuwarden.cel.asksForGpu" -}}
{{- $patterns := list -}}
{{- range .Values.injection.gpuResources -}}
{{- if not (regexMatch "[/*]" .) -}}
{{- fail (printf "injection.gpuResources: %q lacks a domain, as in example.com/gpu" .) -}}
{{- end -}}
{{- $patterns = append $patterns (. | replace "." "[.]" | replace "*" ".*") -}}
{{- end -}}
c.?resources.?limits.orValue({}).exists(name,
  (name.matches('{{ (.Files.Get "tables.json" | fromJson).gpuResources }}') ||
    {{- with $patterns }}
    (name.contains('/') && name.matches('^({{ join "|" . }})$')) ||
    {{- end }}
    name.startsWith('deviceclass.resource.kubernetes.io/')) &&
  string(c.resources.limits[name]) != '0')
{{- end -}}

{{/* CEL: the pod has a DRA claim. Only the webhook can read what it is for. */}}
{{- define "gpuwarden.cel.hasClaim" -}}
size(object.spec.?resourceClaims.orValue([])) > 0
{{- end -}}

{{/* What both Pod webhooks share. Takes (list $ CEL-FOR-A-CONTAINER), and then any CEL for the whole pod. */}}
{{- define "gpuwarden.podWebhook" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
{{- /* A review can leave an Event or a count. */}}
sideEffects: NoneOnDryRun
failurePolicy: {{ $root.Values.podWebhooks.failurePolicy }}
timeoutSeconds: {{ $root.Values.podWebhooks.timeoutSeconds }}
{{- /* A second call would double the wait for a webhook that hangs. */}}
reinvocationPolicy: Never
clientConfig:
  {{- include "gpuwarden.clientConfig" (list $root "/mutate/pods") | nindent 2 }}
rules:
  - apiGroups: [""]
    apiVersions: [v1]
    operations: [CREATE]
    resources: [pods]
    scope: Namespaced
objectSelector:
  matchExpressions:
    - key: app.kubernetes.io/name
      operator: NotIn
      values: [gpuwarden]
matchConditions:
  - name: not-a-mirror-pod
    expression: "!('kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({}))"
  - name: has-a-container-of-interest
    expression: |-
      {{- range slice . 2 }}
      {{ . }} ||
      {{- end }}
      (object.spec.?initContainers.orValue([]) + object.spec.?containers.orValue([])).exists(c,
        {{- index . 1 | nindent 8 }})
{{- end -}}
