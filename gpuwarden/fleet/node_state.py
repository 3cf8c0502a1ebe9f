"""Whether a node serves its GPUs, and if it does not, the one cause to look at first."""

from dataclasses import dataclass
from enum import StrEnum

from gpuconfig.cluster_policy import may_run, runs, workload_of
from gpuconfig.outcomes import Severity
from gpulabels import keys
from gpulabels.agent import DRIVER_NOT_READY, HEALTHY_CONDITION
from gpulabels.controller import HARD, OWN_TAINTS, SOFT, STARTUP_TAINT
from gpulabels.managers import FAILED, MANAGERS, Pause
from gpulabels.mig import INVALID, published_profiles
from gpulabels.operands import ALL_OPERANDS, CONTAINER, VM_PASSTHROUGH, WORKLOAD_OPERANDS
from gpulabels.upgrade import UPGRADE_FAILED
from gpuwarden.fleet.gpu_counts import Supply
from gpuwarden.fleet.node_facts import NodeFacts
from gpuwarden.fleet.operand_chain import NEEDED_FOR_GPUS, PLUGINS
from gpuwarden.fleet.pauses import Owner
from gpuwarden.fleet.quarantine import effects_of, seems_closed_by
from gpuwarden.fleet.readiness import Unknown, missing_on
from gpuwarden.objects.node import Node
from webhook.policy.flaws import Flaw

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
        return (self.supply.offered or 0) if self.is_open else 0

    @property
    def serves(self) -> bool:
        return self.is_open and self.state in (NodeState.SERVING, NodeState.PARTLY_SERVING)


def service_of(view: NodeFacts) -> Service:
    supply = view.supply
    state, cause = _with_closure(view, *(_out_of_service(view) or _by_supply(view)))
    is_barred = view.node.is_cordoned or _is_leaving(view.node) or _has_our_hard_taint(view.node)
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
    if state is NodeState.SERVING and HARD in effects_of(view.node, STARTUP_TAINT):
        lacks = next((f", as {each}" for each in missing_on(view) if not isinstance(each, Unknown)), "")
        return NodeState.CLOSED, f"it still has the start-up taint{lacks}"
    return state, cause


def _has_our_hard_taint(node: Node) -> bool:
    return any(taint.key in OWN_TAINTS and taint.effect != SOFT for taint in node.taints)


def _is_leaving(node: Node) -> bool:
    return any(taint.key in _TAINTS_OF_REMOVAL for taint in node.taints)


def is_cordoned_on_purpose(view: NodeFacts) -> bool:
    """The upgrade controller and the driver manager cordon nodes too."""
    by_driver_manager = any(hold.pause is Pause.DRIVER for hold in view.holds)
    by_upgrade = view.node.is_upgrading or view.labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED
    return (view.node.is_cordoned and not by_driver_manager and not by_upgrade) or _is_leaving(view.node)


def _out_of_service(view: NodeFacts) -> tuple[NodeState, str] | None:
    """What holds whatever the node's resources say."""
    if view.node.has_failed:
        return (
            NodeState.FAILED,
            f"a GPU has failed ({view.node.conditions[HEALTHY_CONDITION].reason or 'GPUHealthy is False'})",
        )
    broken = view.broken_link.brief if view.broken_link else ""
    if view.node.is_upgrading:
        return (
            NodeState.UPGRADING,
            f"its driver upgrade is stalled: {broken}" if broken else "its driver is being upgraded",
        )
    if is_cordoned_on_purpose(view):
        return NodeState.CORDONED, "it is being removed" if _is_leaving(view.node) else "it is cordoned"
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
            else (NodeState.NOT_SERVING, "it is not Ready")
        )
    if view.node.is_cordoned:
        return NodeState.NOT_SERVING, known_fault(view) or "it is cordoned"
    return None


def _change(manager: Pause, view: NodeFacts) -> str:
    if stuck := next((link for link in view.chain.broken if link.is_manager), None):
        return f"a change is stalled: {stuck.brief}"
    if any(hold.owner in (Owner.UNKNOWN, Owner.IN_DOUBT) for hold in view.holds):
        return f"the {manager.owner} has paused its operands, and may or may not be at work"
    return f"the {manager.owner} is at work"


def _by_supply(view: NodeFacts) -> tuple[NodeState, str]:
    supply = view.supply
    if supply.is_complete:
        links = (link for link in view.chain.broken if link.stops_new_jobs)
        return next(((NodeState.DEGRADED, link.brief) for link in links), (NodeState.SERVING, ""))
    if not supply.resources and not view.has_lost_nfd_label and (why := _opted_out(view)):
        return NodeState.OPTED_OUT, why
    fault, chain = known_fault(view), view.chain
    if supply.resources is None:
        return (
            (NodeState.NOT_SERVING, fault)
            if view.broken_link
            else (NodeState.UNKNOWN, "its resources are not known")
        )
    if not view.broken_link and (chain.may_offer_soon or view.is_new):
        return NodeState.STARTING, fault or "it is starting"
    if supply.resources:
        names = (*supply.resources, *supply.shortfall)
        has_withdrawn = any(view.node.capacity.get(name, 0) > supply.resources.get(name, 0) for name in names)
        cause = (
            "the device plugin has withdrawn some as unhealthy"
            if has_withdrawn
            else "the driver lists too few"
        )
        return NodeState.PARTLY_SERVING, view.broken_link.brief if view.broken_link else cause
    if not fault and view.workload == VM_PASSTHROUGH:
        return NodeState.OPTED_OUT, "it passes its GPUs through to VMs"
    return NodeState.NOT_SERVING, fault or _last_guess(view)


def _opted_out(view: NodeFacts) -> str:
    labels, policy = view.labels, view.policy
    if labels.get(ALL_OPERANDS) == "false":
        return "all of its operands are switched off"
    if not (view.node.is_labelled_with_gpu or view.node.has_gpu_on_bus or view.supply.present):
        return "it has no GPU"
    has_mistake = any(each.severity is Severity.FAULT and each.key.endswith(PLUGINS) for each in view.flaws)
    is_on = any(runs(plugin, labels, policy) for plugin in PLUGINS) or may_run(
        "device-plugin", labels, policy
    )
    # With the operator's plugin off in the whole cluster, capacity shows that another plugin serves the node.
    has_other_plugin = labels.get(keys.deploy_key("device-plugin")) == "true" and any(
        view.node.capacity.values()
    )
    if view.node.is_managed and not is_on and not has_mistake and not has_other_plugin:
        is_for_vms = workload_of(labels, policy) != CONTAINER
        return (
            "it gives its GPUs to VMs by other means" if is_for_vms else "its device plugin is switched off"
        )
    return ""


def known_fault(view: NodeFacts) -> str:
    """The deepest cause first: a wrong config shows as a broken pod too."""
    labels = view.labels
    if view.has_lost_nfd_label:
        return "it has lost the label by which the operator finds GPUs"
    if view.overlapping_drivers:
        return "several NVIDIADrivers select it"
    broken = view.broken_link
    if broken and (broken.has_own_cause or broken.operand not in (*PLUGINS, "operator-validator")):
        return broken.brief
    if abandoned := next((hold for hold in view.holds if hold.is_abandoned), None):
        return f"the {abandoned.pause.owner} has abandoned its pause"
    if mistake := next(filter(_may_stop_gpus, view.flaws), None):
        return mistake.problem
    if failed := next(
        (pause for pause, each in MANAGERS.items() if labels.get(each.state_key) == FAILED), None
    ):
        return f"the {failed.owner}'s change has failed"
    if labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED:
        return "its driver upgrade has failed"
    if INVALID in labels.get(keys.GPU_PRODUCT, ""):
        return 'its MIG layout does not fit the "single" strategy'
    return broken.brief if broken else ""


def _may_stop_gpus(flaw: Flaw) -> bool:
    operand = flaw.key.removeprefix(keys.DEPLOY_PREFIX)
    is_aside = operand in WORKLOAD_OPERANDS and operand not in NEEDED_FOR_GPUS
    return flaw.severity is Severity.FAULT and not is_aside


def _last_guess(view: NodeFacts) -> str:
    # GFD gives a GPU in MIG mode no replica.
    is_mig_on = (view.labels.get(keys.GPU_REPLICAS), view.labels.get(keys.MIG_STRATEGY)) == ("0", "mixed")
    if is_mig_on and not published_profiles(view.labels):
        return f"MIG is on with no instance, and needs a layout in {keys.MIG_CONFIG}"
    if any(view.node.capacity.values()):
        return "its device plugin has stopped, or calls every GPU unhealthy"
    if view.node.is_managed and view.cluster.operator.is_absent:
        return "the cluster has no GPU Operator"
    if (health := view.node.conditions.get(HEALTHY_CONDITION)) and health.reason == DRIVER_NOT_READY:
        return "its agent finds no driver"
    return "no device plugin has registered a GPU"
