"""The rule `node-busy`: which changes disturb which of a node's running GPU pods."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpuconfig.cluster_policy import ClusterPolicy, may_run, runs, workload_of
from gpuconfig.gpu_pods import Allocator
from gpuconfig.outcomes import Severity
from gpuconfig.rules import PolicyRule
from gpulabels import keys
from gpulabels.keys import ALLOCATION_MODE, Labels, deploy_key
from gpulabels.operands import ALL_OPERANDS, has_dra_driver, is_on
from kubeio.logs import named, shorten
from webhook.policy.flaws import Flaw, flaw
from webhook.review import LabelWrite

Disruptions = Mapping[str, frozenset[Allocator]]
"""By changed label, whose pods it disturbs."""

_ALL, _OF_PLUGIN, _OF_DRA = frozenset(Allocator), frozenset([Allocator.PLUGIN]), frozenset([Allocator.DRA])


def disruptions_of(write: LabelWrite, policy: ClusterPolicy | None) -> Disruptions:
    live, sent = write.live, write.sent
    found = dict.fromkeys(_reconfigured(live, sent, policy), _ALL)
    if _has_new_plugin_config(live, sent, policy):
        found[keys.PLUGIN_CONFIG] = _OF_PLUGIN
    # The one that starts offers every GPU, including those that the other's pods hold.
    if _has_dra(sent) and not _has_dra(live):
        found[_switch(write, "dra")] = _OF_PLUGIN
    # Without a mode, the operator gives a node the device plugin.
    leaves_dra = live.get(ALLOCATION_MODE) == "dra" != sent.get(ALLOCATION_MODE)
    if leaves_dra or (_has_plugin(sent, policy) and not _has_plugin(live, policy)):
        key = _switch(write, "device-plugin")
        found[key] = found.get(key, frozenset()) | _OF_DRA
    return found


def _reconfigured(live: Labels, sent: Labels, policy: ClusterPolicy | None) -> Iterator[str]:
    """The changed labels that take the GPUs away from whoever uses them."""
    for key in (keys.MIG_CONFIG, keys.VGPU_CONFIG, keys.CC_MODE):
        is_kept = key == keys.MIG_CONFIG and not sent.get(key) and not _resets_mig(live, policy)
        if live.get(key, "") != sent.get(key, "") and not is_kept:
            yield key
    if workload_of(live, policy) != workload_of(sent, policy):
        yield keys.WORKLOAD_CONFIG
    # Without its label the driver's pod goes too, until the operator fills that in again.
    if runs("driver", live, policy) and not runs("driver", sent, policy):
        yield ALL_OPERANDS if is_on(sent, "driver") else deploy_key("driver")


def _resets_mig(live: Labels, policy: ClusterPolicy | None) -> bool:
    """The operator puts its default in the place of a removed `mig.config`."""
    default = policy.default_config(keys.MIG_CONFIG) if policy else ""
    return default not in ("", live.get(keys.MIG_CONFIG)) and live.get(keys.MIG_CAPABLE) != "false"


def _has_new_plugin_config(live: Labels, sent: Labels, policy: ClusterPolicy | None) -> bool:
    is_ours = policy is not None and runs("device-plugin", sent, policy)
    if policy and is_ours and keys.PLUGIN_CONFIG not in policy.config_maps:
        return False
    default = policy.default_config(keys.PLUGIN_CONFIG) if policy and is_ours else ""
    return (live.get(keys.PLUGIN_CONFIG) or default) != (sent.get(keys.PLUGIN_CONFIG) or default)


def _has_dra(labels: Labels) -> bool:
    """Now, or once the operator has followed the node's mode."""
    return labels.get(ALLOCATION_MODE) == "dra" or has_dra_driver(labels)


def _has_plugin(labels: Labels, policy: ClusterPolicy | None) -> bool:
    """Likewise."""
    mode = labels.get(ALLOCATION_MODE)
    is_on_here = (runs if mode == "dra" else may_run)("device-plugin", labels, policy)
    return is_on_here or (mode == "device-plugin" and labels.get(deploy_key("device-plugin")) != "false")


def _switch(write: LabelWrite, word: str) -> str:
    """The changed label that most likely starts this allocator."""
    changed = [change.key for change in write.changes() if change.key.startswith(keys.NVIDIA_PREFIX)]
    return max(changed, key=lambda key: (key == ALLOCATION_MODE, word in key))


def busy_flaws(
    node: str, disruptions: Disruptions, gpu_pods: Mapping[str, Allocator], why_unknown: str
) -> Iterator[Flaw]:
    changed = [key for key, whose in disruptions.items() if why_unknown or whose & {*gpu_pods.values()}]
    if not changed:
        return
    change = f"this change of {', '.join(changed)}"
    if why_unknown:
        problem = f"{change} disturbs GPU pods, and gpuwarden could not tell whether any run on the node"
        yield Flaw(PolicyRule.NODE_BUSY, Severity.UNCHECKED, changed[0], frozenset(), problem, why_unknown)
        return
    names = sorted(name for name, by in gpu_pods.items() if any(by in disruptions[key] for key in changed))
    problem, cure = f"{change} disturbs the GPU pods that run on the node", "drain the node first"
    command = f"kubectl get pods -A --field-selector=spec.nodeName={shorten(node, 253)}"
    yield replace(
        flaw(PolicyRule.NODE_BUSY, changed[0], "", f"{problem} ({named(names)})", cure),
        public=f"{problem} ({len(names)} of them): {cure}. `{command}` lists its pods",
    )
