{{- define "gpuwarden.rules.controller" }}
{{- $modes := (include "gpuwarden.controller" . | fromYaml).modes }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch{{ if has "enforce" (values $modes) }}, patch{{ end }}]
{{- /* Unless repair is enforced, its policy lets it only withdraw a request. */}}
{{- if (include "gpuwarden.controller" . | fromYaml).withdraws }}
- apiGroups: [""]
  resources: [nodes/status]
  verbs: [patch]
{{- end }}
{{- if and (eq $modes.repair "enforce") (include "gpuwarden.controller" . | fromYaml).settings.repair.evict }}
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
{{- end }}
- apiGroups: [""]
  resources: [pods]
  verbs: [list, watch]
- apiGroups: [apps]
  resources: [daemonsets]
  verbs: [list, watch]
- apiGroups: [nvidia.com]
  resources: [clusterpolicies]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch]
{{- if eq .Values.rbac.configMaps "cluster" }}
{{- include "gpuwarden.rules.configMaps" . }}
{{- end }}
{{- if include "gpuwarden.controllerRecords" (list . "history") }}
{{- /* For the top owner of a pod that a failure has hit. */}}
- apiGroups: [batch]
  resources: [jobs]
  verbs: [get]
- apiGroups: [apps]
  resources: [replicasets, statefulsets]
  verbs: [get]
- apiGroups: [""]
  resources: [pods]
  verbs: [get]
{{- end }}
{{- if include "gpuwarden.controllerRecords" (list . "podEvents") }}
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
{{- end }}
{{- /* Only the standing audit reads the rest, and a rollout the NodePools. */}}
- apiGroups: [nvidia.com]
  resources: [nvidiadrivers]
  verbs: [list]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [list]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list]
- apiGroups: [karpenter.sh]
  resources: [nodepools]
  verbs: [list]
- apiGroups: [machine.openshift.io]
  resources: [machinesets]
  verbs: [list]
- apiGroups: [cluster.x-k8s.io]
  resources: [machinedeployments, machinesets]
  verbs: [list]
{{- end }}

{{- define "gpuwarden.rules.controllerEvents" }}
- apiGroups: [""]
  resources: [events]
  verbs: [create]
{{- end }}

{{- define "gpuwarden.rules.history" }}
{{- /* It creates them with a server-side apply, which RBAC can hold to names. */}}
- apiGroups: [""]
  resources: [configmaps]
  resourceNames: {{ include "gpuwarden.historyMaps" . }}
  verbs: [get, create, patch]
{{- end }}

{{- define "gpuwarden.rules.restarts" }}
- apiGroups: [""]
  resources: [pods]
  verbs: [delete]
{{- end }}

{{- define "gpuwarden.rules.lease" }}
{{- /* RBAC cannot hold `create` to a name. */}}
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [{{ include "gpuwarden.controllerName" . }}]
  verbs: [get, patch]
{{- end }}

{{- $controller := include "gpuwarden.controller" . | fromYaml }}
{{- if $controller.enabled }}
{{- $name := include "gpuwarden.controllerName" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuwarden.metadata" (list . $name "controller") | nindent 2 }}
{{- include "gpuwarden.grant" (dict "root" . "account" $name "name" $name
  "rules" (include "gpuwarden.rules.controller" .)) }}
{{- include "gpuwarden.grant" (dict "root" . "account" $name "name" (print $name "-lease")
  "namespace" .Release.Namespace "rules" (include "gpuwarden.rules.lease" .)) }}
{{- if include "gpuwarden.controllerRecords" (list . "history") }}
{{- include "gpuwarden.grant" (dict "root" . "account" $name "name" (print $name "-history")
  "namespace" .Release.Namespace "rules" (include "gpuwarden.rules.history" .)) }}
{{- end }}
{{- /* A node's Events are kept in the namespace `default`. */}}
{{- include "gpuwarden.grant" (dict "root" . "account" $name "name" (print $name "-events")
  "namespace" "default" "rules" (include "gpuwarden.rules.controllerEvents" .)) }}
{{- if eq $controller.modes.pools "enforce" }}
{{- include "gpuwarden.grant" (dict "root" . "account" $name "name" (print $name "-restarts")
  "namespace" .Values.operatorNamespace "rules" (include "gpuwarden.rules.restarts" .)) }}
{{- end }}
{{- if eq .Values.rbac.configMaps "operatorNamespace" }}
{{- include "gpuwarden.grant" (dict "root" . "account" $name "name" (print $name "-configs")
  "namespace" .Values.operatorNamespace "rules" (include "gpuwarden.rules.configMaps" .)) }}
{{- end }}
{{- end }}
