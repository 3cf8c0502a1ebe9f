{{- $controller := include "gpuwarden.controller" . | fromYaml }}
{{- if $controller.enabled }}
{{- $name := include "gpuwarden.controllerName" . }}
{{- $selector := include "gpuwarden.selectorLabels" (list . "controller") }}
{{- $modeLabels := include "gpuwarden.controllerModeLabels" $controller }}
{{- $tolerations := $controller.tolerations | default list }}
{{- range list "status-taint" "startup-taint" }}
{{- $tolerations = append $tolerations (dict "key" (print . ".cluster-autoscaler.kubernetes.io/gpuwarden") "operator" "Exists") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuwarden.metadata" (list . $name "controller") | nindent 2 }}
    {{- $modeLabels | nindent 4 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge ($selector | fromYaml) ($modeLabels | fromYaml) ($controller.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- $config := set (include "gpuwarden.config" . | fromYaml) "controller" $controller.settings }}
        {{- merge (dict "gpuwarden.dev/config" (toYaml $config)) ($controller.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      {{- include "gpuwarden.imagePullSecrets" . | nindent 6 }}
      {{- include "gpuwarden.placement" (set $controller "tolerations" $tolerations) | nindent 6 }}
      affinity:
        {{- with $controller.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- include "gpuwarden.awayFromGpus" . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          {{- /* Or the pod that it replaces would push it onto a GPU node, whose repair would wait for it. */}}
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
      containers:
        - name: controller
          image: {{ include "gpuwarden.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpuwarden, controller]
          args:
            - --host=$(POD_IP)
            - --port={{ $controller.port }}
            - --config=/etc/gpuwarden/config.yaml
            - --namespace={{ .Release.Namespace }}
            - --lease={{ $name }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - name: http
              containerPort: {{ $controller.port }}
          {{- /* A replica that waits for the Lease is ready too, or a rollout would never end. */}}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            {{- toYaml $controller.resources | nindent 12 }}
          securityContext:
            {{- include "gpuwarden.restricted" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/gpuwarden, readOnly: true}
      volumes:
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef: {fieldPath: "metadata.annotations['gpuwarden.dev/config']"}
{{- end }}
