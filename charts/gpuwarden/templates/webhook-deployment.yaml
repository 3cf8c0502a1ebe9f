{{- if .Values.webhook.enabled }}
{{- $name := include "gpuwarden.fullname" . }}
{{- $webhook := .Values.webhook }}
{{- $certificates := .Values.certificates }}
{{- $onHost := $webhook.hostNetwork.enabled }}
{{- $port := ternary $webhook.hostNetwork.port $webhook.port $onHost }}
{{- $selector := include "gpuwarden.selectorLabels" (list . "webhook") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuwarden.metadata" (list . $name "webhook") | nindent 2 }}
spec:
  replicas: {{ $webhook.replicas }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- /* On the host's network a new replica may need the port that an old one holds. */}}
      maxSurge: 1
      maxUnavailable: {{ ternary 1 0 $onHost }}
  template:
    metadata:
      labels:
        {{- include "gpuwarden.podLabels" (list . "webhook") | nindent 8 }}
      annotations:
        {{- $config := dict "gpuwarden.dev/config" (include "gpuwarden.config" .) }}
        {{- merge $config ($webhook.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $webhook.preStopSeconds 20 }}
      {{- if $onHost }}
      hostNetwork: true
      {{- end }}
      {{- include "gpuwarden.imagePullSecrets" . | nindent 6 }}
      {{- include "gpuwarden.placement" $webhook | nindent 6 }}
      affinity:
        {{- with $webhook.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- include "gpuwarden.awayFromGpus" . | nindent 8 }}
        {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- $selector | nindent 14 }}
        {{- end }}
      containers:
        - name: webhook
          image: {{ include "gpuwarden.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [gpuwarden, serve]
          args:
            - --host=$(POD_IP)
            - --port={{ $port }}
            - --config=/etc/gpuwarden/config.yaml
            - --namespace={{ .Release.Namespace }}
            {{- if eq $certificates.source "builtIn" }}
            - --ca-secret={{ $name }}-ca
            - --service={{ $name }}
            - --webhook-configuration={{ $name }}
            - --ca-lifetime={{ $certificates.builtIn.caLifetime }}
            - --cert-lifetime={{ $certificates.builtIn.certLifetime }}
            {{- else }}
            - --tls-cert=/etc/gpuwarden-tls/tls.crt
            - --tls-key=/etc/gpuwarden-tls/tls.key
            {{- end }}
          env:
            {{- /* The pod's own address is of the right family on an IPv6 cluster too. */}}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - name: https
              containerPort: {{ $port }}
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with $webhook.preStopSeconds }}
          lifecycle:
            preStop:
              sleep:
                seconds: {{ . }}
          {{- end }}
          resources:
            {{- toYaml $webhook.resources | nindent 12 }}
          securityContext:
            {{- include "gpuwarden.restricted" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/gpuwarden, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if ne $certificates.source "builtIn" }}
            - {name: tls, mountPath: /etc/gpuwarden-tls, readOnly: true}
            {{- end }}
      volumes:
        {{- /* Not from a ConfigMap: in a rollout that is stuck on an image that cannot be pulled, an old replica
        that restarts would read the new config, and inject that image. */}}
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef: {fieldPath: "metadata.annotations['gpuwarden.dev/config']"}
        {{- /* In memory: the serving key passes through it, and gunicorn's heartbeat must not wait for a disk. */}}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- if ne $certificates.source "builtIn" }}
        - name: tls
          secret:
            secretName: {{ ternary $certificates.secret.name (print $name "-tls") (eq $certificates.source "secret") | quote }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gpuwarden.metadata" (list . $name "webhook") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: https}
{{- if $webhook.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpuwarden.metadata" (list . $name "webhook") | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- /* A broken replica must not hold up a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}
{{- end }}
