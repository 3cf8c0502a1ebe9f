# `make generate` writes docs/reference/chart-values.md from this file, so each value has a comment above it.

# Where the GPU Operator runs. It must exist. It drives the config, the webhooks' conditions and selectors, and
# the policies. With a wrong one the guard does nothing.
operatorNamespace: gpu-operator

# Every rule and injection only warns and logs, and so do the GPU failures that are untried on hardware. The
# controller only reports.
trial: false

# Node labels, such as `{pool: canary}`. On a node that lacks one of them, every label rule only warns and logs.
# It must not contradict `nodeWebhooks.nodeSelector`.
enforceOn: {}

# Rule id to `enforce`, `warn` or `off`. For the policy's rules, `deny` makes one that warns refuse a person.
# See docs/reference/rules.md.
rules: {}

# More service accounts in the operator's namespace, by kind of writer, as in `{operator: [my-operator]}`.
# `*` stands for any characters.
writers: {}

# Two lists of user names: `users`, whom the policy only warns, and `holdToRules`, programs that it holds to the
# rules all the same. See docs/how-it-works/policy.md.
programs: {}

# The labels that each set of nodes should have. `audit` finds drift, and `controller.pools` can roll it out.
# An entry is like
# `{name: inference, selector: {pool: inference}, labels: {nvidia.com/mig.config: all-3g.40gb}, maxUnavailable: 1}`.
# See docs/guides/change-a-pool.md.
pools: []

configMapWebhook:
  # Warns of a write to a ConfigMap of the operator's whose configs are broken or in use. It never refuses, always
  # fails open, and has the pod webhooks' timeout. Unless it is set, it follows `nodeWebhooks.policy`.
  enabled: null

staleWritePolicy:
  # Refuses the operator's stale writes inside the API server, while the webhook is down too.
  enabled: true

repairPolicy:
  # Makes the guard's repairs inside the API server, while the webhook is down too. `true`, `false` or `auto`, which
  # means: if the guard is on, and the cluster serves MutatingAdmissionPolicy as v1.
  # See docs/how-it-works/repair-policy.md.
  enabled: auto

rbac:
  # Where the webhook and the controller may read ConfigMaps: `operatorNamespace`, which must exist, or `cluster`,
  # for an install that cannot wait for that namespace.
  configMaps: operatorNamespace

# All components and the injected containers run this image.
image:
  # Without a tag, such as registry.example.com/gpuwarden. A published chart names the image that was published
  # with it. Otherwise it is required, unless every pod is turned off.
  repository: ""
  # Empty for the chart's `appVersion`. Quote one that looks like a number, or use `--set-string`.
  tag: ""
  # `sha256:...`, which pins the image.
  digest: ""
  # With `Always`, an operand cannot start while the registry is down.
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace. See also `injection.pullSecretNamespaces`.
  pullSecrets: []

# The two webhooks that judge a write to a node.
nodeWebhooks:
  # The mutating webhook, for the operator's and the node managers' writes.
  guard: true
  # The validating webhook, for everyone else's.
  policy: true
  # `Ignore` lets a write through when gpuwarden does not answer. `Fail` refuses it, and is for tests.
  failurePolicy: Ignore
  # The longest that a write waits for an answer. A slow one costs the vGPU and CC managers their version-locked write.
  timeoutSeconds: 1
  # Labels that limit both webhooks, the stale-write policy and the repair policy to one pool of nodes.
  nodeSelector: {}

# The webhooks that change a pod as it is created.
podWebhooks:
  # `Ignore` lets a pod start unchanged when gpuwarden does not answer. `Fail` refuses it, and is for tests.
  failurePolicy: Ignore
  # The longest that a pod's creation waits for an answer.
  timeoutSeconds: 2

# Each injection is turned off under `rules`. See docs/how-it-works/injection.md.
injection:
  # More namespaces with operands, such as that of a standalone device plugin.
  extraNamespaces: []
  # The namespaces that hold copies of `image.pullSecrets`. If there are any secrets, no other gets our image.
  pullSecretNamespaces: []
  # More variables for the vGPU device manager's validator.
  vgpuValidatorEnv: {}
  # More resource names that count as a GPU for preflight. `*` stands for any characters.
  gpuResources: []
  # A pod with a preflight prefers the nodes that have not failed, unless it has a preference of its own.
  avoidFailedNodes: true
  # How long a preflight waits on a failed GPU before it exits with 42. `null` waits for as long as the failure
  # lasts. See docs/how-it-works/preflight.md.
  preflightWaitSeconds: null

# What is kept beside the logs. See docs/how-it-works/records.md.
recording:
  # The webhook's Event on the Node for each changed setting, denial and repair, for `gpuwarden history`.
  events: true
  # The webhook's daily counts in a ConfigMap, for `gpuwarden report`.
  counts: true
  # The controller's ConfigMaps of failures, GPU-hours and acts, for `gpuwarden gpus`, `availability` and `report`.
  history: true
  # The controller's Event for each pod that a GPU's failure has hit, in the pod's own namespace.
  podEvents: true

# The webhook's certificate. Calls can fail, and be let through, while you change the source. Helm 4 then needs
# `--force-conflicts` once, to take `caBundle` over from the replicas. See docs/how-it-works/certificates.md.
certificates:
  # `builtIn`, with which the replicas keep a CA of their own in the Secret `gpuwarden-ca`, `certManager` or `secret`.
  source: builtIn
  builtIn:
    # The life of a CA. A shorter value also applies to the present CA.
    caLifetime: 365d
    # The life of a replica's certificate, which never outlasts its CA.
    certLifetime: 24h
  certManager:
    # `name`, `kind` and `group` of an issuer that fills in `ca.crt`. Empty for a CA made for this release.
    # cert-manager's injector fills in `caBundle`.
    issuerRef: {}
  secret:
    # A `kubernetes.io/tls` Secret in the release's namespace, for `gpuwarden.NAMESPACE.svc`.
    name: ""
    # Its CA in PEM, as from `--set-file`. Leave it empty if an injector fills in `caBundle`.
    caBundle: ""
    # For both webhook configurations, to ask that injector for it.
    annotations: {}

# The server behind every webhook. See docs/how-it-works/server.md.
webhook:
  # `false` removes the server, and every webhook that would call it.
  enabled: true
  # They are spread over nodes and zones where possible.
  replicas: 2
  # Also serves `/metrics`. The API server of a private GKE cluster reaches pods on 443 and 10250 only.
  port: 10250
  hostNetwork:
    # For an API server that cannot reach pods. The pods then need the `privileged` level of Pod Security.
    enabled: false
    # The port on the host, where the kubelet holds 10250.
    port: 9441
  # How long a stopping replica goes on serving, until no API server sends it new connections.
  preStopSeconds: 10
  # A drain takes one replica at a time.
  disruptionBudget: true
  # Annotations for both webhook configurations, whatever the source of the certificate.
  configurationAnnotations: {}
  # As in a pod.
  priorityClassName: ""
  # There is no CPU limit, as throttling would delay writes.
  resources: {requests: {cpu: 100m, memory: 128Mi}, limits: {memory: 512Mi}}
  # As in a pod.
  nodeSelector: {}
  # Replaces the preference for nodes without GPUs.
  affinity: {}
  # As in a pod.
  tolerations: []
  # More labels for its pods.
  podLabels: {}
  # More annotations for its pods.
  podAnnotations: {}

# The DaemonSet that watches each node's GPUs. See docs/how-it-works/agent.md.
agent:
  # `false` also turns `inject-preflight` off, unless `rules` names it. Run `gpuwarden cleanup` afterwards, or the
  # last verdicts stay on the nodes.
  enabled: true
  # Its Service leads only to the agent of the caller's node.
  port: 9440
  # The time between probes.
  intervalSeconds: 30
  # How long a pause may last before the node's condition calls it stuck.
  stuckAfterSeconds: 1800
  # A reason of the condition `GPUHealthy`, `xid-N` or `sxid-N`, to `failed`, `warning` or `application`, as in
  # `{xid-109: failed, RowRemapPending: failed}`. See docs/how-it-works/gpu-health.md.
  severities: {}
  gfdLabels:
    # Publishes GPU Feature Discovery's `nvidia.com/` labels, for clusters without it.
    enabled: false
    # How those labels describe MIG instances: `none`, `single` or `mixed`.
    migStrategy: none
  hostPaths:
    # The folder that holds the driver container's root, `driver`, and the validators' files, `validations`. Never
    # the driver's root itself.
    nvidia: /run/nvidia
    # Mounted read-only, for a driver that is installed on the host. Empty mounts nothing, which suits a cluster
    # whose operator installs all drivers.
    root: /
    # The only host folder that it writes, apart from that of `agent.rebootFile`.
    state: /var/lib/gpuwarden
    # The folder of the socket on which the kubelet tells which GPUs a pod holds. Change it if your kubelet has
    # another `--root-dir`. It is mounted only while preflight is on, or the controller looks for the pods that a
    # failure hit. Empty mounts nothing, and a failed GPU then stops every GPU pod on its node.
    podResources: /var/lib/kubelet/pod-resources
  # For kured: a file on the host, as `/run/FOLDER/NAME`, that exists while a repair asks for a reboot. The folder is
  # mounted writable. See docs/guides/automate-repairs.md.
  rebootFile: ""
  # Replaces the default, which is the nodes with `nvidia.com/gpu.present`, or with NFD's label `pci-10de`,
  # `pci-0300_10de` or `pci-0302_10de`.
  nodeSelector: {}
  # Replaces that default too.
  affinity: {}
  # By default it tolerates every taint.
  tolerations: [{operator: Exists}]
  # With a high priority the agent may preempt a job to get onto a full node.
  priorityClassName: ""
  # Or `type: OnDelete`. There is no surge, as two agents would write one node.
  updateStrategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 10%}}
  # As in a DaemonSet.
  minReadySeconds: 0
  # A probe's child process counts too.
  resources: {requests: {cpu: 10m, memory: 96Mi}, limits: {memory: 512Mi}}
  # More labels for its pods.
  podLabels: {}
  # More annotations for its pods.
  podAnnotations: {}
  # More flags for `gpuwarden-agent run`. See docs/reference/commands.md.
  extraArgs: []
  policy:
    # Holds an agent's token to its own node, and to its own labels, annotations, conditions and Events.
    # See docs/reference/rights.md.
    enabled: true

# Each feature has a mode. With `report` the controller only says what it would do, and `trial` holds it there.
# See docs/how-it-works/controller.md.
controller:
  # Unless it is set, it follows `webhook.enabled`. After you turn it off, run
  # `gpuwarden cleanup --controller-only`, as nothing else reopens the nodes that it has closed.
  enabled: null
  # Closes a node whose GPU has failed to new pods.
  quarantine:
    # `off`, `report` or `enforce`.
    mode: report
    # `taint`, `cordon`, or `auto`: a `NoSchedule` taint where the operands tolerate it, and otherwise a cordon.
    # The controller's page gives the costs of a cordon.
    method: auto
    # How long a node is failed before it is closed.
    afterSeconds: 10
    # How long it is healthy before it is reopened.
    releaseAfterSeconds: 600
    # How many may be closed at a time: a count, or a share of the GPU nodes.
    maxNodes: 10%
  # Lifts a pause that is proven to be abandoned.
  pauses:
    # `off`, `report` or `enforce`.
    mode: report
    # How long a proof must hold before the pause is lifted. At least 60.
    afterSeconds: 120
  # Takes the start-up taint off a new node once its GPUs are ready.
  startup:
    # `off`, `report` or `enforce`.
    mode: report
    # The age at which a node that is not ready is overdue.
    deadlineSeconds: 1800
    # With `release` an overdue node loses the taint, and with `hold` it keeps it.
    onDeadline: release
  # Rolls out the labels that `pools` declares, as `gpuwarden rollout` would. See docs/how-it-works/rollouts.md.
  pools:
    # `off`, `report` or `enforce`.
    mode: report
    # A closed node that still has jobs after this is reopened, and tried later.
    waitSeconds: 3600
    # How long a change may take.
    deadlineSeconds: 1800
    # How long a closure, a proof or a failure must stand.
    settleSeconds: 10
    # Close a busy node even where only a cordon will do.
    cordonBusy: false
  # Has an engine reboot a failed node once it is empty. See docs/how-it-works/repair.md.
  repair:
    # `off`, `report` or `enforce`, which needs `quarantine` to enforce too.
    mode: report
    # A node label to ask with, beside the condition, as GKE and HyperPod want.
    label: {}
    # Evict nothing and ask for nothing until `gpuwarden repair approve NODE`. An approval counts for one request.
    approval: false
    # What may be evicted: any of `cpu`, `failed` and `all`.
    evict: []
    # How long after a repair's start `all` applies.
    evictAfterSeconds: 3600
    # How many nodes may be between empty and verified. A node that waits for its jobs does not count.
    maxNodes: 1
    # Requests for one node in a week.
    attempts: 2
    # How long an engine has to reboot the node, and then how long the node has to prove itself.
    deadlineSeconds: 1800
  # One leads. A second takes over sooner than a lost node's pod is replaced.
  replicas: 1
  # For `/metrics` and `/healthz`.
  port: 9442
  # As in a pod.
  priorityClassName: ""
  # Its memory grows with the fleet. See docs/reference/performance.md.
  resources: {requests: {cpu: 50m, memory: 128Mi}, limits: {memory: 1Gi}}
  # As in a pod.
  nodeSelector: {}
  # Replaces the preference for nodes without GPUs.
  affinity: {}
  # Added to those for our own two taints.
  tolerations: []
  # More labels for its pods.
  podLabels: {}
  # More annotations for its pods.
  podAnnotations: {}

# For Prometheus and Grafana. See docs/guides/monitoring.md.
monitoring:
  # A ConfigMap with the Grafana dashboard, labelled for Grafana's sidecar.
  dashboard: false
  # A PodMonitor for each component. It needs the Prometheus Operator's CRDs.
  podMonitors: false
  # A PrometheusRule with the alerts. It needs `monitoring.podMonitors`.
  alerts: false
  # What your Prometheus and Grafana select these objects by.
  labels: {}
  # The time between scrapes.
  interval: 30s
  # How long before a certificate expires its alert fires. 0 is a sixth of the built-in certificate's life, or 7
  # days with another source.
  certificateWarningSeconds: 0
  # Where your people can read docs/guides/gpu-failed.md. The alert for a failed GPU links to it.
  runbookUrl: ""
  # Names of alerts to leave out.
  disabledAlerts: []
