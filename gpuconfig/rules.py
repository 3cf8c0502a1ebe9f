"""The table of rules. A row is an id, an outcome, a severity and a summary.

The config's schema, the chart's `tables.json` and docs/reference/rules.md all come from it. The audit's
rules are here too, so that `serve` can check a config without the audit's code.
"""

from gpuconfig.outcomes import Outcome, Rule, Severity

_DENIED, _REPAIRED, _INJECTED, _WARNED = Outcome.DENIED, Outcome.REPAIRED, Outcome.INJECTED, Outcome.WARNED
_FAULT, _WARNING = Severity.FAULT, Severity.WARNING


# fmt: off
class GuardRule(Rule):
    OPERATOR_OVERWRITE = ("operator-stale-overwrite", _DENIED, None,
        "Turns one non-empty deploy or `mig.config` value into another")
    OPERATOR_UPGRADE = ("operator-stale-upgrade", _DENIED, None,
        "Starts an upgrade that is under way")
    OPERATOR_OPT_OUT = ("operator-opt-out", _REPAIRED, None,
        "Deletes a `false` or a word of yours, which its next pass would turn into `true`")
    MANAGER_OPT_OUT = ("manager-opt-out", _REPAIRED, None,
        "Changes a `false`")
    MANAGER_UNSET = ("manager-unset-label", _REPAIRED, None,
        "Brings back a label that was removed or emptied")
    MANAGER_OWN_PAUSE = ("manager-own-pause", _REPAIRED, None,
        "Does more than add or remove its own pause")
    CLOSED_NODE_UNCORDON = ("closed-node-uncordon", _REPAIRED, None,
        "Lifts the cordon with which the controller or a rollout has closed a node")


class PolicyRule(Rule):
    DEPLOY_NEAR_MISS = ("deploy-near-miss", _DENIED, _FAULT,
        "Sets a deploy label to a near miss of `true` or `false`")
    DEPLOY_CUSTOM_VALUE = ("deploy-custom-value", _WARNED, _WARNING,
        "Sets a deploy label to any other word, so that the operand will not run")
    UNKNOWN_VALUE = ("unknown-value", _DENIED, _FAULT,
        "Sets a value outside a closed set")
    UNKNOWN_CONFIG = ("unknown-config", _DENIED, _FAULT,
        "Names a config that does not exist. Warned if the list is unknown or may be incomplete")
    MIG_NOT_CAPABLE = ("mig-not-capable", _DENIED, _FAULT,
        "Asks for a MIG layout on GPUs without MIG")
    MIG_STRATEGY = ("mig-strategy", _DENIED, _FAULT,
        "Asks for several profiles under `single`. Warned if only the node's label says `single`")
    VALIDATOR_NEEDED = ("validator-needed", _WARNED, _FAULT,
        "Switches off a validator that an operand needs in order to start")
    PLUGIN_AND_DRA = ("plugin-and-dra", _WARNED, _WARNING,
        "Leaves both the device plugin and the DRA driver on")
    WORKLOAD_MISMATCH = ("workload-mismatch", _WARNED, _WARNING,
        "Leaves an operand on that does not fit the workload")
    PAUSE_LIFTED = ("pause-lifted", _WARNED, None,
        "Lifts a manager's pause")
    KEY_NEAR_MISS = ("key-near-miss", _WARNED, _WARNING,
        "Sets a key that nearly matches a known one")
    OPERAND_ON_IN_CHANGE = ("operand-on-in-change", _WARNED, None,
        "Switches an operand on while a manager waits for that kind of pod to go")
    NODE_BUSY = ("node-busy", _WARNED, None,
        "Reconfigures the GPUs or how they are handed out, or stops the driver, under running GPU pods")
    MIG_CONFIG_REMOVED = ("mig-config-removed", _WARNED, None,
        "Removes `mig.config` from a node whose GPUs are split, so that the operator wipes the layout")
    CONFIG_MAP_UNUSABLE = ("config-map-unusable", _WARNED, _FAULT,
        "Starts an operand whose ConfigMap is missing, or holds no usable list")
    CONFIG_DEFAULT_UNKNOWN = ("config-default-unknown", _WARNED, _FAULT,
        "Leaves a node on a default config that does not exist")
    CONFIG_UNREAD = ("config-unread", _WARNED, _WARNING,
        "Names a config that nothing on the node will read or apply")
    PLUGIN_CONFIG_REJECTED = ("plugin-config-rejected", _WARNED, _FAULT,
        "Chooses a config on which the device plugin will not start")
    PLUGIN_CONFIG_IGNORED = ("plugin-config-ignored", _WARNED, _WARNING,
        "Chooses a config of which the device plugin ignores a part")
    MIG_ON_SOME_GPUS = ("mig-on-some-gpus", _WARNED, _FAULT,
        "Asks for MIG on only some of the GPUs under `single`")
    MIG_UNDER_NONE = ("mig-under-none", _WARNED, _WARNING,
        "Asks for a MIG layout under the strategy `none`")
    MIG_OTHER_MODEL = ("mig-other-model", _WARNED, _FAULT,
        "Asks for a layout whose profiles the node's GPU model does not have")
    MIG_NO_INSTANCES = ("mig-no-instances", _WARNED, _FAULT,
        "Asks for MIG with no instance, so that no GPU is on offer")


class ConfigMapRule(Rule):
    CONFIG_INVALID = ("config-invalid", _WARNED, _FAULT,
        "Stores a config that its reader rejects or partly ignores")
    CONFIG_IN_USE_REMOVED = ("config-in-use-removed", _WARNED, None,
        "Removes a config that nodes use")
    CONFIG_IN_USE_EDITED = ("config-in-use-edited", _WARNED, None,
        "Changes a config that nodes use, under its old name")


class AuditRule(Rule):
    PAUSE_ABANDONED = ("pause-abandoned", None, _FAULT,
        "A pause whose owner is gone, has finished or cannot start again, or one in a template")
    PAUSE_MAYBE_ABANDONED = ("pause-maybe-abandoned", None, _WARNING,
        "A pause of the CC manager, which may have finished or may be resetting the GPUs")
    PAUSE_OWNER_UNKNOWN = ("pause-owner-unknown", None, _WARNING,
        "A pause, where the operator or its pods cannot be seen")
    OPERAND_BROKEN = ("operand-broken", None, _FAULT,
        "A pod of a node's GPU stack is unschedulable, crash-looping, cannot pull its image, or long waits")
    OPERAND_MISSING = ("operand-missing", None, _FAULT,
        "A part of a node's GPU stack is on, and has no pod")
    OPERATOR_BROKEN = ("operator-broken", None, _FAULT,
        "No pod works of the operator, of NFD's master, or of the DRA driver's controller")
    COMPUTE_DOMAIN_NOT_READY = ("compute-domain-not-ready", None, _FAULT,
        "The IMEX daemon of a ComputeDomain fails. A warning while it only waits for its peers")
    GPU_PODS_REJECTED = ("gpu-pods-rejected", None, _FAULT,
        "A kubelet keeps rejecting the GPU pods that it is sent. A warning if its topology policy does")
    GPU_PODS_CANNOT_START = ("gpu-pods-cannot-start", None, _FAULT,
        "A node cannot give a pod its GPUs. A warning unless three fail by a known fault of the node")
    MONITOR_ALARM = ("monitor-alarm", None, _FAULT,
        "Another monitor reports a GPU's fault. A warning on an open node that our agent finds well")
    TWO_PLUGINS = ("two-device-plugins", None, _WARNING,
        "Two device plugins register the GPUs of one node")
    CDI_UNSUPPORTED = ("cdi-unsupported", None, _WARNING,
        "CDI is on, and the node's containerd is older than 1.7")
    TOOLKIT_SOCKET = ("toolkit-socket", None, _WARNING,
        "On RKE2, k3s, k0s or MicroK8s, the toolkit is not given the socket of their containerd")
    RDMA_WITHOUT_DRIVER = ("rdma-without-driver", None, _WARNING,
        "RDMA is on, and the node has no network driver")
    RUNTIME_CLASS_MISSING = ("runtime-class-missing", None, _WARNING,
        "A GPU pod names no RuntimeClass, where NVIDIA's runtime is not the default")
    GPUS_LOST_ON_RELOAD = ("gpus-lost-on-reload", None, _WARNING,
        "With no CDI and no device specs, a reload of systemd takes the GPUs from containers")
    GPUS_NOT_OFFERED = ("gpus-not-offered", None, _FAULT,
        "A node offers none of its GPUs, or fewer than it has, and no other finding says why")
    UPGRADE_STALLED = ("upgrade-stalled", None, _FAULT,
        "A driver upgrade cannot go on. A warning while it waits for a job, as it was told to")
    GPUS_OFFERED_TWICE = ("gpus-offered-twice", None, _FAULT,
        "The device plugin offers GPUs that pods hold through DRA, or the other way round")
    CONFIG_NOT_APPLIED = ("config-not-applied", None, _FAULT,
        "A node offers other resources than its MIG layout or its sharing config gives")
    CLUSTER_POLICY_NOT_READY = ("cluster-policy-not-ready", None, _FAULT,
        "ClusterPolicy is not ready. A warning if the state of a node can explain that")
    DRIVERS_OVERLAP = ("drivers-overlap", None, _FAULT,
        "Two NVIDIADriver objects select one node")
    NFD_LABEL_LOST = ("nfd-label-lost", None, _FAULT,
        "A node has GPUs, and none of the labels by which the operator finds them")
    OPERATOR_MISSING = ("operator-missing", None, _WARNING,
        "Deploy labels other than `false` in a cluster that has no operator")
    STATE_FAILED = ("state-failed", None, _FAULT,
        "A failed MIG, vGPU or CC change, or a failed driver upgrade")
    MIG_INVALID = ("mig-invalid", None, _FAULT,
        "`gpu.product` says `MIG-INVALID`. A warning where the operator's device plugin is off")
    LEFTOVER_DEPLOY_LABELS = ("leftover-deploy-labels", None, _FAULT,
        "Deploy labels other than `false` or a word of yours where `gpu.present` is `false`")
    GPU_UNHEALTHY = ("gpu-unhealthy", None, _FAULT,
        "`GPUHealthy` is False. A warning while it is Unknown")
    GPU_WARNING = ("gpu-warning", None, _WARNING,
        "`GPUHealthy` is True, and the agent warns of something")
    GPU_TO_REPLACE = ("gpu-to-replace", None, _FAULT,
        "A card has shown a fault that it stores itself. A warning for three failures of its own in 28 days")
    OPERANDS_STUCK = ("operands-stuck", None, _FAULT,
        "`GPUOperandsStuck` is True. A warning if only a driver manager that is at work holds the node")
    AGENT_MISSING = ("agent-missing", None, _WARNING,
        "A GPU node without the agent's conditions, in a cluster that has agents")
    AGENT_SILENT = ("agent-silent", None, _WARNING,
        "No heartbeat from the agent for 15 minutes")
    TAINT_NOT_TOLERATED = ("taint-not-tolerated", None, _FAULT,
        "An operator's DaemonSet does not tolerate a taint of ours. A warning if the taint is soft")
    STARTUP_TAINT_STAYS = ("startup-taint-stays", None, _FAULT,
        "A node or a template has the start-up taint, and no running controller will remove it")
    STARTUP_TAINT_RETURNS = ("startup-taint-returns", None, _FAULT,
        "A template has the start-up taint where its platform puts it back, or a node has got it back")
    CLOSURE_UNATTENDED = ("closure-unattended", None, _WARNING,
        "A node that the controller closed, and that no running controller looks after")
    CONTROLLER_WAITS = ("controller-waits", None, _WARNING,
        "A healthy node that only `release` reopens, or one whose controller's record is unreadable")
    REPAIR_GIVEN_UP = ("repair-given-up", None, _FAULT,
        "A node that stays closed, because its repair ran out of attempts or time")
    REPAIR_UNATTENDED = ("repair-unattended", None, _FAULT,
        "A request for a reboot that no running controller looks after. A warning at another stage")
    ROLLOUT_STOPPED = ("rollout-stopped", None, _FAULT,
        "A rollout has failed on a node")
    ROLLOUT_UNATTENDED = ("rollout-unattended", None, _FAULT,
        "Nobody drives a rollout, or its record is unreadable. A warning if it has no node closed")
    POOL_DRIFT = ("pool-drift", None, _WARNING,
        "A node lacks a label that its pool declares")
    NODE_POOL_DRIFT = ("node-pool-drift", None, _WARNING,
        "A Karpenter NodePool sets a config label otherwise than one of its nodes, or than their pool")
    POOL_OVERLAP = ("pool-overlap", None, _FAULT,
        "A node is in two pools")
    INJECTION_MISSED = ("injection-missed", None, _WARNING,
        "A pod that would be injected today and was not")
    INJECTION_OUTDATED = ("injection-outdated", None, _WARNING,
        "A pod whose injection differs from today's")
    INJECTION_CANNOT_PULL = ("injection-cannot-pull", None, _FAULT,
        "A pod that waits for our image")
    PREFLIGHT_WAITING = ("preflight-waiting", None, _WARNING,
        "A pod that waits in its preflight check, because a GPU has failed")
    AFFINITY_ON_HEALTH = ("affinity-on-health", None, _WARNING,
        "A pod on a failed node requires `gpuwarden.dev/healthy`, so a restart of the kubelet would end it")


class Injection(Rule):
    VGPU_VALIDATOR = ("inject-vgpu-validator", _INJECTED, None,
        "The vGPU device manager validates for itself")
    PLUGIN_VALIDATOR = ("inject-plugin-validator", _INJECTED, None,
        "Plugin validation knows when the plugin is off")
    CONFIG_SYNC = ("inject-config-sync", _INJECTED, None,
        "`config-sync` runs in place of `config-manager`")
    PREFLIGHT = ("inject-preflight", _INJECTED, None,
        "A GPU pod first asks whether its node's GPUs are healthy")
# fmt: on


RULES: dict[str, Rule] = {
    rule: rule for rule in (*GuardRule, *PolicyRule, *ConfigMapRule, *AuditRule, *Injection)
}
RULE_IDS: tuple[str, ...] = tuple(RULES)
