{{- define "gpuwarden.fullname" -}}
{{- ternary .Release.Name (printf "%s-gpuwarden" .Release.Name) (contains "gpuwarden" .Release.Name) | trunc 50 | trimSuffix "-" -}}
{{- end -}}

{{- define "gpuwarden.labels" -}}
app.kubernetes.io/name: gpuwarden
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* Takes (list $ PATH). */}}
{{- define "gpuwarden.clientConfig" -}}
service:
  name: {{ include "gpuwarden.fullname" (first .) }}
  namespace: {{ (first .).Release.Namespace | quote }}
  path: {{ last . }}
  port: 443
{{- $certificates := (first .).Values.certificates }}
{{- if and (eq $certificates.source "secret") $certificates.secret.caBundle }}
caBundle: {{ $certificates.secret.caBundle | b64enc }}
{{- end }}
{{- end -}}

{{/* The check stands here, so that values which turn every pod off need no image. */}}
{{- define "gpuwarden.image" -}}
{{- with .Values.image -}}
{{- if not .repository -}}
{{- fail (printf "image.repository is required, as this copy of the chart names no image. Build the Dockerfile, push it as REGISTRY/gpuwarden:%s, and pass --set image.repository=REGISTRY/gpuwarden" $.Chart.AppVersion) -}}
{{- end -}}
{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end -}}
{{- end -}}

{{- define "gpuwarden.imagePullSecrets" -}}
{{- with .Values.image.pullSecrets -}}
imagePullSecrets:
{{- range . }}
  - name: {{ . | quote }}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* For a container that passes Pod Security `restricted`. The image names its own numeric user. */}}
{{- define "gpuwarden.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end -}}

{{- define "gpuwarden.agentName" -}}
{{ include "gpuwarden.fullname" . }}-agent
{{- end -}}

{{/* Takes (list $ COMPONENT). */}}
{{- define "gpuwarden.selectorLabels" -}}
app.kubernetes.io/name: gpuwarden
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* The metadata of an object in the release's namespace. Takes (list $ NAME COMPONENT). */}}
{{- define "gpuwarden.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "gpuwarden.labels" (first .) | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* The user's pod labels under ours. Takes (list $ COMPONENT). */}}
{{- define "gpuwarden.podLabels" -}}
{{- $ours := include "gpuwarden.selectorLabels" . | fromYaml -}}
{{- merge $ours ((get (first .).Values (last .)).podLabels | default dict) | toYaml -}}
{{- end -}}

{{/* The settings of a pod that pass through from the values, where they are set. */}}
{{- define "gpuwarden.placement" -}}
{{- range $key := list "nodeSelector" "tolerations" "priorityClassName" -}}
{{- with get $ $key }}
{{ dict $key . | toYaml }}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* A Role, or a ClusterRole if there is no namespace, and its binding. Takes a dict of root, name, account,
namespace and rules. */}}
{{- define "gpuwarden.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) -}}
{{- range $object := list $kind (print $kind "Binding") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $object }}
metadata:
  name: {{ $.name }}
  {{- with $.namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels:
    {{- include "gpuwarden.labels" $.root | nindent 4 }}
{{- if eq $object $kind }}
rules:
  {{- $.rules | trim | nindent 2 }}
{{- else }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $.name }}
subjects:
  - kind: ServiceAccount
    name: {{ $.account }}
    namespace: {{ $.root.Release.Namespace | quote }}
{{- end }}
{{- end }}
{{- end -}}

{{/* For the metadata of both webhook configurations: the user's annotations, under those that say who fills in
caBundle if the replicas do not. */}}
{{- define "gpuwarden.configurationAnnotations" -}}
{{- $certificates := .Values.certificates -}}
{{- $forCa := dict -}}
{{- if eq $certificates.source "certManager" -}}
{{- $forCa = dict "cert-manager.io/inject-ca-from" (printf "%s/%s" .Release.Namespace (include "gpuwarden.fullname" .)) -}}
{{- else if eq $certificates.source "secret" -}}
{{- $forCa = $certificates.secret.annotations | default dict -}}
{{- end -}}
{{- with mergeOverwrite (dict) (.Values.webhook.configurationAnnotations | default dict) $forCa -}}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end -}}
{{- end -}}

{{/* The labels that are `true` on a node with an NVIDIA GPU: NFD's three spellings, and the operator's. */}}
{{- define "gpuwarden.gpuNodeLabels" -}}
- feature.node.kubernetes.io/pci-10de.present
- feature.node.kubernetes.io/pci-0300_10de.present
- feature.node.kubernetes.io/pci-0302_10de.present
- nvidia.com/gpu.present
{{- end -}}

{{/* Takes (list $ NAME). */}}
{{- define "gpuwarden.monitoringMetadata" -}}
{{- $root := first . -}}
name: {{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- merge (include "gpuwarden.labels" $root | fromYaml) ($root.Values.monitoring.labels | default dict) | toYaml | nindent 2 }}
{{- end -}}

{{/* Not empty if the hook for ConfigMaps is registered. With --reuse-values its section may be absent. */}}
{{- define "gpuwarden.hasConfigMapWebhook" -}}
{{- $given := (.Values.configMapWebhook | default dict).enabled -}}
{{- ternary "true" "" (and .Values.webhook.enabled (ternary $given .Values.nodeWebhooks.policy (kindIs "bool" $given))) -}}
{{- end -}}

{{/* Rule id to action, as YAML. */}}
{{- define "gpuwarden.actions" -}}
{{- /* With no agent to ask, preflight would only delay every GPU pod. */ -}}
{{- $actions := ternary dict (dict "inject-preflight" "off") .Values.agent.enabled -}}
{{- range $id, $action := .Values.rules -}}
{{- /* YAML reads a bare `off` as false. */ -}}
{{- $_ := set $actions $id ($action | default "off") -}}
{{- end -}}
{{- toYaml $actions -}}
{{- end -}}

{{/* A duration such as 1h30m, in seconds. */}}
{{- define "gpuwarden.seconds" -}}
{{- $total := 0 -}}
{{- range regexFindAll "[0-9]+[dhms]" . -1 -}}
{{- $unit := get (dict "d" 86400 "h" 3600 "m" 60 "s" 1) (trunc -1 .) -}}
{{- $total = add $total (mul (trimAll "dhms" . | atoi) $unit) -}}
{{- end -}}
{{- $total -}}
{{- end -}}
