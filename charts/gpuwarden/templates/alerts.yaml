{{/* The replicas renew with a third of the life left, so a sixth means that a renewal is overdue. */}}
{{- define "gpuwarden.certificateWarning" -}}
{{- $builtIn := .Values.certificates.builtIn -}}
{{- $life := min (include "gpuwarden.seconds" $builtIn.certLifetime) (include "gpuwarden.seconds" $builtIn.caLifetime) -}}
{{- $usual := ternary (div $life 6) (mul 7 86400) (eq .Values.certificates.source "builtIn") -}}
{{- .Values.monitoring.certificateWarningSeconds | default $usual | int -}}
{{- end -}}

{{- define "gpuwarden.alerts.agent" }}
{{- $job := printf `job="%s/%s"` .Release.Namespace (include "gpuwarden.agentName" .) }}
{{- $node := "{{ $labels.node }}" }}
- alert: GpuwardenGPUUnhealthy
  {{- /* An agent of release 0.1.0 has only the verdict. */}}
  expr: >-
    max by (node, reason, gpu, uuid) (gpuwarden_agent_fault{ {{- $job -}} })
    and on (node) max by (node) (gpuwarden_agent_verdict{ {{- $job }},verdict="failed"}) == 1
    or on (node) max by (node) (gpuwarden_agent_verdict{ {{- $job }},verdict="failed"}) == 1
  for: 2m
  labels: {severity: critical}
  annotations:
    summary: >-
      {{ "{{ with $labels.gpu }}GPU {{ . }}{{ else }}A GPU{{ end }}" }} of {{ $node }} has
      failed{{ "{{ with $labels.reason }} ({{ . }}){{ end }}" }}.
    description: >-
      Run gpuwarden explain {{ $node }} for its faults and the pods that were hit. Then follow
      {{ .Values.monitoring.runbookUrl | default "docs/guides/gpu-failed.md in gpuwarden's source" }}
    {{- with .Values.monitoring.runbookUrl }}
    runbook_url: {{ . | quote }}
    {{- end }}
- alert: GpuwardenPodsWaitInPreflight
  expr: max by (node) (gpuwarden_agent_preflight_waiting_pods{ {{- $job -}} }) > 0
  for: 2m
  labels: {severity: warning}
  annotations:
    summary: "{{ "{{ $value }}" }} pods wait on {{ $node }}, because a GPU has failed."
    description: They start when the failure clears. Run gpuwarden explain {{ $node }} for their names and the fault.
- alert: GpuwardenPauseStuck
  expr: max by (node) (gpuwarden_agent_operands_stuck{ {{- $job -}} }) == 1
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: The operands of {{ $node }} have been paused for too long.
    description: Run gpuwarden explain {{ $node }} to see who holds the pause.
- alert: GpuwardenAgentSilent
  expr: >-
    max by (node) (up{ {{- $job -}} }) == 0
    or (
    sum by (node) (increase(gpuwarden_agent_node_writes_total{ {{- $job }},result="failed"}[10m])) > 0
    unless sum by (node) (increase(gpuwarden_agent_node_writes_total{ {{- $job }},result="written"}[10m])) > 0
    )
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The agent of {{ $node }} is down, or cannot write its node.
    description: The node's GPU conditions and labels are not being kept current. Read the agent's log.
- alert: GpuwardenAgentCannotSave
  expr: min by (node) (gpuwarden_agent_state_saved{ {{- $job -}} }) == 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The agent of {{ $node }} cannot save its state.
    description: The node's condition GPUHealthy names the file and the cause, which is most often a full disk.
{{- end }}

{{- define "gpuwarden.alerts.webhook" }}
{{- $job := printf `job="%s/%s"` .Release.Namespace (include "gpuwarden.fullname" .) }}
- alert: GpuwardenWebhookDown
  expr: absent(up{ {{- $job -}} } == 1)
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: No replica of the webhook answers.
    description: Label writes pass unchecked, and new pods start without their injections.
- alert: GpuwardenCertificateExpiring
  expr: >-
    min by (pod) (gpuwarden_certificate_expiry_timestamp_seconds{ {{- $job -}} }) - time()
    < {{ include "gpuwarden.certificateWarning" . }}
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The certificate of {{ "{{ $labels.pod }}" }} is near its expiry, or missing.
    description: Once it has expired, the API server skips the webhook in silence. Read the pod's log.
{{- /* A fresh read cures a stale write within seconds, so denials that go on are of a write that is meant. */}}
- alert: GpuwardenOperatorDenied
  expr: sum(increase(gpuwarden_reviews_total{ {{- $job }},writer="operator",outcome="denied"}[10m])) > 3
  for: 30m
  labels: {severity: critical}
  annotations:
    summary: The GPU Operator is being denied again and again.
    description: A new release of the operator may have outgrown the guard. Set the rule that the log names to warn.
{{- end }}

{{- define "gpuwarden.alerts.controller" }}
{{- $job := printf `job="%s/%s"` .Release.Namespace (include "gpuwarden.controllerName" .) }}
{{- $modes := (include "gpuwarden.controller" . | fromYaml).modes }}
{{- $count := "{{ $value }}" }}
- alert: GpuwardenControllerHasNoLeader
  expr: absent(gpuwarden_controller_synced{ {{- $job -}} } == 1)
  for: 10m
  labels: {severity: {{ ternary "critical" "warning" (has "enforce" (values $modes)) }}}
  annotations:
    summary: No replica of the controller both holds the Lease and sees the whole fleet.
    description: No node is closed or opened, no pause is lifted, and the fleet's alerts are blind. Read its log.
- alert: GpuwardenControllerCannotWrite
  expr: sum(increase(gpuwarden_controller_actions_total{ {{- $job }},result="failed"}[5m])) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The controller's writes to nodes keep failing.
    description: Its log names the node and the cause.
- alert: GpuwardenHistoryNotSaved
  expr: sum(increase(gpuwarden_controller_history_saves_total{ {{- $job }},result="failed"}[5m])) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The controller cannot save its history of failures and GPU-hours.
    description: It goes on closing nodes. Its log names the ConfigMap and the cause.
- alert: GpuwardenQuarantineCapReached
  expr: max(gpuwarden_controller_waiting_nodes{ {{- $job }},reason="cap"}) > 0
  for: 1m
  labels: {severity: critical}
  annotations:
    summary: More nodes have failed than maxNodes allows to be closed. {{ $count }} stay open.
    description: Many failures at once often have one cause, such as a bad driver. Run gpuwarden status.
- alert: GpuwardenRepairGivenUp
  expr: max(gpuwarden_controller_repair_nodes{ {{- $job }},stage="given-up"}) > 0
  for: 1m
  labels: {severity: warning}
  annotations:
    summary: The controller has given up the repair of {{ $count }} nodes, which stay closed.
    description: Run gpuwarden repair for the cause, and for the command that prints each card's ticket.
- alert: GpuwardenQuarantineIsSoft
  expr: max(gpuwarden_controller_closed_nodes{ {{- $job }},by="PreferNoSchedule"}) > 0
  for: 1m
  labels: {severity: warning}
  annotations:
    summary: Failed nodes have only a PreferNoSchedule taint, so they still take pods when the others are full.
    description: >-
      Add {key: status-taint.cluster-autoscaler.kubernetes.io/gpuwarden, operator: Exists} to the GPU Operator's values
      daemonsets.tolerations (keep nvidia.com/gpu in that list) and node-feature-discovery.worker.tolerations, and to
      spec.tolerations of each NVIDIADriver. gpuwarden doctor names the DaemonSets that lack it.
- alert: GpuwardenNodeAwaitsPerson
  expr: max by (reason) (gpuwarden_controller_waiting_nodes{ {{- $job }},reason=~"release|startup-overdue|startup-returned|unreadable-record|unwritable|rollout-stopped|rollout-refused"}) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The controller leaves {{ $count }} nodes to a person ({{ "{{ $labels.reason }}" }}).
    description: Run gpuwarden audit, or read the Events whose source is gpuwarden-controller.
- alert: GpuwardenOptOutLost
  expr: max by (gpu_node, label) (gpuwarden_controller_lost_opt_outs{ {{- $job -}} })
  labels: {severity: warning}
  annotations:
    summary: One of NVIDIA's programs has switched an operand of {{ "{{ $labels.gpu_node }}" }} back on.
    description: To restore the opt-out, run kubectl label node {{ "{{ $labels.gpu_node }} --overwrite {{ $labels.label }}" }}=false
- alert: GpuwardenNodeOffersNoGPUs
  expr: max(gpuwarden_fleet_nodes{ {{- $job }},state="not-serving"}) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "{{ $count }} GPU nodes should offer GPUs and offer none."
    description: Run gpuwarden status for the nodes and their causes.
- alert: GpuwardenUpgradeStalled
  expr: max(gpuwarden_fleet_findings{ {{- $job }},rule="upgrade-stalled",severity="fault"}) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: A driver upgrade is stalled.
    description: Run gpuwarden audit to see what it waits for.
- alert: GpuwardenAuditStale
  expr: >-
    max(gpuwarden_controller_synced{ {{- $job -}} }) == 1
    unless time() - max(gpuwarden_fleet_audit_timestamp_seconds{ {{- $job -}} }) < 900
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: The controller's standing audit does not finish, so the fleet's metrics are old or missing.
    description: Read the controller's log.
{{- end }}

{{- if .Values.monitoring.alerts }}
{{- $known := list }}
{{- $rules := list }}
{{- range $component := list "agent" "webhook" "controller" }}
{{- range include (print "gpuwarden.alerts." $component) $ | fromYamlArray }}
{{- $known = append $known .alert }}
{{- if and (include "gpuwarden.isEnabled" (list $ $component)) (not (has .alert $.Values.monitoring.disabledAlerts)) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
{{- end }}
{{- range .Values.monitoring.disabledAlerts }}
{{- if not (has . $known) }}
{{- fail (printf "monitoring.disabledAlerts: unknown alert %q; the alerts are %s" . (join ", " $known)) }}
{{- end }}
{{- end }}
{{- with $rules }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpuwarden.monitoringMetadata" (list $ (include "gpuwarden.fullname" $)) | nindent 2 }}
spec:
  groups:
    - name: gpuwarden
      rules:
        {{- toYaml . | nindent 8 }}
{{- end }}
{{- end }}
