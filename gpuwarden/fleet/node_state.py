"""Whether a node serves its GPUs, and if it does not, the one cause to look at first."""

from dataclasses import dataclass
from enum import StrEnum

from gpuconfig.cluster_policy import may_run, runs, workload_of
from gpuconfig.outcomes import Severity
from gpulabels import keys
from gpulabels.agent import HEALTHY_CONDITION
from gpulabels.controller import HARD, OWN_TAINTS, SOFT, STARTUP_TAINT
from gpulabels.managers import Pause
from gpulabels.operands import ALL_OPERANDS, CONTAINER, VM_PASSTHROUGH
from gpulabels.rollout import hold_in
from gpulabels.upgrade import UPGRADE_FAILED
from gpuwarden.fleet.causes import by_peer, guess, known_fault, of_link
from gpuwarden.fleet.gpu_counts import Supply
from gpuwarden.fleet.leads import lead_of_job, lead_of_supply
from gpuwarden.fleet.node_facts import NodeFacts
from gpuwarden.fleet.operand_chain import PLUGINS
from gpuwarden.fleet.pauses import Owner
from gpuwarden.fleet.quarantine import effects_of, health_of, seems_closed_by
from gpuwarden.fleet.readiness import Unknown, missing_on
from gpuwarden.fleet.rejections import failed_starts, rejects_all
from gpuwarden.objects.alarms import Alarm
from gpuwarden.objects.clouds import has_gpus_by_cloud
from gpuwarden.objects.node import Node

# Autoscalers close a node with a taint in place of a cordon, and then evict its operands too.
_TAINTS_OF_REMOVAL = (
    "karpenter.sh/disrupted",
    "karpenter.sh/disruption",
    "ToBeDeletedByClusterAutoscaler",
    "node.kubernetes.io/out-of-service",
)


class NodeState(StrEnum):
    """From the best to the worst."""

    SERVING = "serving"
    OPTED_OUT = "opted-out"
    UNKNOWN = "unknown"
    STARTING = "starting"
    CORDONED = "cordoned"
    CLOSED = "closed"
    UPGRADING = "upgrading"
    PAUSED = "paused"
    DEGRADED = "degraded"
    PARTLY_SERVING = "partly-serving"
    NOT_SERVING = "not-serving"
    FAILED = "failed"


@dataclass(frozen=True)
class Service:
    state: NodeState
    supply: Supply
    cause: str = ""
    """Short, and the same for all the nodes that share it. Empty for a node that serves all of its GPUs."""
    is_open: bool = True
    """False if it takes no new pod, whatever it offers."""

    @property
    def gpus_on_offer(self) -> int:
        return (self.supply.offered or 0) if self.is_open and self.state is not NodeState.DEGRADED else 0

    @property
    def serves(self) -> bool:
        return self.is_open and self.state in (NodeState.SERVING, NodeState.PARTLY_SERVING)


def service_of(view: NodeFacts) -> Service:
    supply = view.supply
    state, cause = _with_closure(view, *(_out_of_service(view) or _by_supply(view)))
    is_barred = view.node.is_cordoned or is_leaving(view.node) or _has_our_hard_taint(view.node)
    return Service(state, supply, cause, view.node.is_ready and not is_barred)


def _with_closure(view: NodeFacts, state: NodeState, cause: str) -> tuple[NodeState, str]:
    """A fault of the node's own stays its state, since reopening would not cure that."""
    how = seems_closed_by(view.node)
    closed = f"the controller has closed it{f' with only {SOFT}' if how == SOFT else ''}"
    if how and state is NodeState.FAILED:
        return state, f"{cause}, and {closed}"
    if how == SOFT and state is NodeState.SERVING:
        return state, closed
    if how not in ("", SOFT) and state in (NodeState.SERVING, NodeState.CORDONED):
        return NodeState.CLOSED, closed
    if (
        hold_in(view.node.annotations)
        and state in (NodeState.SERVING, NodeState.CORDONED)
        and not is_leaving(view.node)
    ):
        return NodeState.CLOSED, "a rollout has closed it"
    if state is NodeState.SERVING and HARD in effects_of(view.node, STARTUP_TAINT):
        lacks = next((f", as {each}" for each in missing_on(view) if not isinstance(each, Unknown)), "")
        return NodeState.CLOSED, f"it still has the start-up taint{lacks}"
    return state, cause


def _has_our_hard_taint(node: Node) -> bool:
    return any(taint.key in OWN_TAINTS and taint.effect != SOFT for taint in node.taints)


def is_leaving(node: Node) -> bool:
    return node.is_deleted or any(taint.key in _TAINTS_OF_REMOVAL for taint in node.taints)


def is_cordoned_on_purpose(view: NodeFacts) -> bool:
    """The upgrade controller and the driver manager cordon nodes too."""
    by_driver_manager = any(hold.pause is Pause.DRIVER for hold in view.holds)
    by_upgrade = view.node.is_upgrading or view.labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED
    return (view.node.is_cordoned and not by_driver_manager and not by_upgrade) or is_leaving(view.node)


def peer_alarm(view: NodeFacts) -> Alarm | None:
    """Another monitor's report of a GPU's fault, unless the node is joining, leaving or being changed."""
    if view.cluster.clock.is_recent(view.node.created) or view.managers_at_work:
        return None
    return (
        None if is_leaving(view.node) else next((each for each in view.node.alarms if each.is_of_gpus), None)
    )


def _out_of_service(view: NodeFacts) -> tuple[NodeState, str] | None:
    """What holds whatever the node's resources say."""
    if view.node.has_failed:
        return (
            NodeState.FAILED,
            f"a GPU has failed ({view.node.conditions[HEALTHY_CONDITION].reason or 'GPUHealthy is False'})",
        )
    if (alarm := peer_alarm(view)) and view.node.is_cordoned and not view.node.is_upgrading:
        return NodeState.NOT_SERVING, by_peer(alarm).cause
    broken = of_link(view.broken_link, view).cause if view.broken_link else ""
    if view.node.is_upgrading:
        return (
            NodeState.UPGRADING,
            f"its driver upgrade is stalled: {broken}" if broken else "its driver is being upgraded",
        )
    if is_cordoned_on_purpose(view):
        return NodeState.CORDONED, "it is being removed" if is_leaving(view.node) else "it is cordoned"
    is_unaffected = view.supply.is_complete and not view.node.is_cordoned
    # A MIG change may reboot the node, which does not take longer than the grace.
    stays_down = not view.node.is_ready and not view.is_new
    if (managers := view.managers_at_work) and not is_unaffected and not stays_down:
        return NodeState.PAUSED, broken or _change(managers[0], view)
    if not view.node.is_ready:
        if not view.supply.resources and (why := _opted_out(view)):
            return NodeState.OPTED_OUT, why
        is_starting = view.cluster.clock.is_recent(view.node.created)
        return (
            (NodeState.STARTING, "it is starting")
            if is_starting
            else (
                NodeState.NOT_SERVING,
                view.cluster.evidence.diagnose(lead_of_supply(view)).after("it is not Ready"),
            )
        )
    if view.node.is_cordoned:
        return NodeState.NOT_SERVING, known_fault(view).cause or "it is cordoned"
    return None


def _change(manager: Pause, view: NodeFacts) -> str:
    if stuck := next((link for link in view.chain.broken if link.is_manager), None):
        return f"a change is stalled: {of_link(stuck, view).cause}"
    if any(hold.owner in (Owner.UNKNOWN, Owner.IN_DOUBT) for hold in view.holds):
        return f"the {manager.owner} has paused its operands, and may or may not be at work"
    return f"the {manager.owner} is at work"


def _by_supply(view: NodeFacts) -> tuple[NodeState, str]:
    supply = view.supply
    if supply.is_complete:
        if unusable := _why_unusable(view):
            return NodeState.DEGRADED, unusable
        return (
            NodeState.SERVING,
            "its MIG change has failed, so it keeps an older layout" * view.has_failed_mig_change,
        )
    if not supply.resources and not view.has_lost_nfd_label and (why := _opted_out(view)):
        return NodeState.OPTED_OUT, why
    fault, chain = known_fault(view).cause, view.chain
    if supply.resources is None:
        return (
            (NodeState.NOT_SERVING, fault)
            if view.broken_link
            else (NodeState.UNKNOWN, "its resources are not known")
        )
    is_stuck = view.broken_link or any(hold.is_abandoned for hold in view.holds)
    if not is_stuck and (chain.may_offer_soon or view.is_new or view.is_just_relabelled):
        return NodeState.STARTING, fault or "it is starting"
    if supply.resources:
        return NodeState.PARTLY_SERVING, of_link(view.broken_link, view).cause if view.broken_link else guess(
            view
        )
    if not fault and view.workload == VM_PASSTHROUGH:
        return NodeState.OPTED_OUT, "it passes its GPUs through to VMs"
    return NodeState.NOT_SERVING, fault or guess(view)


def _why_unusable(view: NodeFacts) -> str:
    """Although all of its GPUs are on offer."""
    if link := next((each for each in view.chain.broken if each.stops_new_jobs), None):
        return of_link(link, view).cause
    if rejects_all(view):
        return "its kubelet rejects the GPU pods that it is sent"
    if failed := failed_starts(view):
        return view.cluster.evidence.diagnose(lead_of_job(failed[0])).after("its GPU pods cannot start")
    return by_peer(alarm).cause if (alarm := peer_alarm(view)) and not is_vouched_for(view) else ""


def is_vouched_for(view: NodeFacts) -> bool:
    """Our agent finds its GPUs well, so another monitor's report may be out of date."""
    return health_of(view.node, view.cluster.clock.now) == "True"


def _opted_out(view: NodeFacts) -> str:
    labels, policy = view.labels, view.policy
    if labels.get(ALL_OPERANDS) == "false":
        return "all of its operands are switched off"
    by_cloud = has_gpus_by_cloud(view.node.all_labels)
    if not (
        view.node.is_labelled_with_gpu
        or view.node.has_gpu_on_bus
        or view.supply.present
        or by_cloud
        or view.is_chosen_by_plugin
        or view.uses_dra
    ):
        return "it has no GPU"
    has_mistake = any(each.severity is Severity.FAULT and each.key.endswith(PLUGINS) for each in view.flaws)
    is_on = any(runs(plugin, labels, policy) for plugin in PLUGINS) or may_run(
        "device-plugin", labels, policy
    )
    # With the operator's plugin off in the whole cluster, capacity shows that another plugin serves the node.
    has_other_plugin = labels.get(keys.deploy_key("device-plugin")) == "true" and (
        any(view.node.capacity.values()) or by_cloud
    )
    has_other_plugin |= (
        view.uses_dra
        or view.is_chosen_by_plugin
        or (view.workload == CONTAINER and bool(view.plugin_pods) and view.plugin_pods[0].role is not None)
    )
    if view.node.is_managed and not is_on and not has_mistake and not has_other_plugin:
        is_for_vms = workload_of(labels, policy) != CONTAINER
        return (
            "it gives its GPUs to VMs by other means" if is_for_vms else "its device plugin is switched off"
        )
    return ""
