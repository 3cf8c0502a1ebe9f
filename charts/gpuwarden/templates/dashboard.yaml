{{- if .Values.monitoring.dashboard }}
{{- $metadata := include "gpuwarden.monitoringMetadata" (list . (print (include "gpuwarden.fullname" .) "-dashboard")) | fromYaml }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- /* The label by which Grafana's sidecar finds it, unless monitoring.labels gives it another value. */}}
  {{- merge $metadata (dict "labels" (dict "grafana_dashboard" "1")) | toYaml | nindent 2 }}
data:
  gpuwarden.json: |
    {{- .Files.Get "dashboard.json" | trim | nindent 4 }}
{{- end }}
