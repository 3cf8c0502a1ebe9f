{{- if .Values.monitoring.podMonitors }}
{{- range $component, $name := dict "webhook" (include "gpuwarden.fullname" .) "agent" (include "gpuwarden.agentName" .) "controller" (include "gpuwarden.controllerName" .) }}
{{- if include "gpuwarden.isEnabled" (list $ $component) }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpuwarden.monitoringMetadata" (list $ $name) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "gpuwarden.selectorLabels" (list $ $component) | nindent 6 }}
  podMetricsEndpoints:
    - interval: {{ $.Values.monitoring.interval }}
      {{- if eq $component "webhook" }}
      port: https
      scheme: https
      {{- /* Prometheus sends no credentials here, and the built-in CA is stored beside its key. */}}
      tlsConfig: {insecureSkipVerify: true}
      {{- else }}
      port: http
      {{- end }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- end }}
{{- end }}
{{- end }}
