"""Whether a node serves its GPUs, and if it does not, the one cause to look at first."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum

from gpuconfig.cluster_policy import may_run, runs, workload_of
from gpuconfig.outcomes import Severity
from gpulabels import keys
from gpulabels.agent import HEALTHY_CONDITION
from gpulabels.controller import HARD, OWN_TAINTS, SOFT, STARTUP_TAINT
from gpulabels.managers import FAILED, MANAGERS, Pause
from gpulabels.mig import INVALID, published_profiles
from gpulabels.operands import ALL_OPERANDS, CONTAINER, VM_PASSTHROUGH, WORKLOAD_OPERANDS
from gpulabels.upgrade import STATES_UNDER_WAY, UPGRADE_FAILED
from gpuwarden.audit.finding import Problem
from gpuwarden.audit.operator import has_lost_nfd_label, overlapping_drivers
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.gpu_counts import Supply
from gpuwarden.fleet.operand_chain import NEEDED_FOR_GPUS, PLUGINS, Chain
from gpuwarden.fleet.pauses import Owner
from gpuwarden.fleet.quarantine import effects_of, seems_closed_by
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


def service_of(node: Node, fleet: Fleet) -> Service:
    supply = fleet.supplies[node.name]
    state, cause = _with_closure(node, *(_out_of_service(node, fleet) or _by_supply(node, supply, fleet)))
    is_barred = node.is_cordoned or _is_leaving(node) or _has_our_hard_taint(node)
    return Service(state, supply, cause, node.is_ready and not is_barred)


def services_of(fleet: Fleet, problems: Iterable[Problem]) -> dict[str, Service]:
    """By node, with the causes that only a check has found."""
    services = {node.name: service_of(node, fleet) for node in fleet.nodes}
    for each in problems:
        if each.cause and services[each.name].state in (NodeState.UPGRADING, NodeState.PAUSED):
            services[each.name] = replace(services[each.name], cause=each.cause)
    return services


def _with_closure(node: Node, state: NodeState, cause: str) -> tuple[NodeState, str]:
    """A fault of the node's own stays its state, since reopening would not cure that."""
    how = seems_closed_by(node)
    closed = f"the controller has closed it{f' with only {SOFT}' if how == SOFT else ''}"
    if how and state is NodeState.FAILED:
        return state, f"{cause}, and {closed}"
    if how == SOFT and state is NodeState.SERVING:
        return state, closed
    if how not in ("", SOFT) and state in (NodeState.SERVING, NodeState.CORDONED):
        return NodeState.CLOSED, closed
    if state is NodeState.SERVING and HARD in effects_of(node, STARTUP_TAINT):
        return NodeState.CLOSED, "it still has the start-up taint"
    return state, cause


def _has_our_hard_taint(node: Node) -> bool:
    return any(taint.key in OWN_TAINTS and taint.effect != SOFT for taint in node.taints)


def _is_leaving(node: Node) -> bool:
    return any(taint.key in _TAINTS_OF_REMOVAL for taint in node.taints)


def is_upgrading(node: Node) -> bool:
    return node.labels.get(keys.UPGRADE_STATE) in STATES_UNDER_WAY


def is_cordoned_on_purpose(node: Node, fleet: Fleet) -> bool:
    """The upgrade controller and the driver manager cordon nodes too."""
    by_driver_manager = any(hold.pause is Pause.DRIVER for hold in fleet.holds.get(node.name, ()))
    by_upgrade = is_upgrading(node) or node.labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED
    return (node.is_cordoned and not by_driver_manager and not by_upgrade) or _is_leaving(node)


def _out_of_service(node: Node, fleet: Fleet) -> tuple[NodeState, str] | None:
    """What holds whatever the node's resources say."""
    if node.has_failed:
        return (
            NodeState.FAILED,
            f"a GPU has failed ({node.conditions[HEALTHY_CONDITION].reason or 'GPUHealthy is False'})",
        )
    broken = _broken_link(node, fleet)
    if is_upgrading(node):
        return (
            NodeState.UPGRADING,
            f"its driver upgrade is stalled: {broken}" if broken else "its driver is being upgraded",
        )
    if is_cordoned_on_purpose(node, fleet):
        return NodeState.CORDONED, "it is being removed" if _is_leaving(node) else "it is cordoned"
    is_unaffected = fleet.supplies[node.name].is_complete and not node.is_cordoned
    # A MIG change may reboot the node, which does not take longer than the grace.
    stays_down = not node.is_ready and not fleet.clock.is_recent(node.started)
    if (managers := fleet.managers_at_work(node)) and not is_unaffected and not stays_down:
        return NodeState.PAUSED, broken or _change(managers[0], node, fleet)
    if not node.is_ready:
        if not fleet.supplies[node.name].resources and (why := _opted_out(node, fleet)):
            return NodeState.OPTED_OUT, why
        is_starting = fleet.clock.is_recent(node.created)
        return (
            (NodeState.STARTING, "it is starting")
            if is_starting
            else (NodeState.NOT_SERVING, "it is not Ready")
        )
    if node.is_cordoned:
        return NodeState.NOT_SERVING, known_fault(node, fleet) or "it is cordoned"
    return None


def _change(manager: Pause, node: Node, fleet: Fleet) -> str:
    if stuck := next((link for link in fleet.chains.get(node.name, Chain()).broken if link.is_manager), None):
        return f"a change is stalled: {stuck.brief}"
    if any(hold.owner in (Owner.UNKNOWN, Owner.IN_DOUBT) for hold in fleet.holds.get(node.name, ())):
        return f"the {manager.owner} has paused its operands, and may or may not be at work"
    return f"the {manager.owner} is at work"


def _by_supply(node: Node, supply: Supply, fleet: Fleet) -> tuple[NodeState, str]:
    if supply.is_complete:
        links = (link for link in fleet.chains.get(node.name, Chain()).broken if link.stops_new_jobs)
        return next(((NodeState.DEGRADED, link.brief) for link in links), (NodeState.SERVING, ""))
    if not supply.resources and not has_lost_nfd_label(node, fleet) and (why := _opted_out(node, fleet)):
        return NodeState.OPTED_OUT, why
    fault, chain = known_fault(node, fleet), fleet.chains.get(node.name, Chain())
    if supply.resources is None:
        return (
            (NodeState.NOT_SERVING, fault)
            if _broken_link(node, fleet)
            else (NodeState.UNKNOWN, "its resources are not known")
        )
    if not _broken_link(node, fleet) and (chain.may_offer_soon or fleet.clock.is_recent(node.started)):
        return NodeState.STARTING, fault or "it is starting"
    if supply.resources:
        names = (*supply.resources, *supply.shortfall)
        has_withdrawn = any(node.capacity.get(name, 0) > supply.resources.get(name, 0) for name in names)
        cause = (
            "the device plugin has withdrawn some as unhealthy"
            if has_withdrawn
            else "the driver lists too few"
        )
        return NodeState.PARTLY_SERVING, _broken_link(node, fleet) or cause
    if not fault and workload_of(node.labels, fleet.catalog.policy) == VM_PASSTHROUGH:
        return NodeState.OPTED_OUT, "it passes its GPUs through to VMs"
    return NodeState.NOT_SERVING, fault or _last_guess(node, fleet)


def _opted_out(node: Node, fleet: Fleet) -> str:
    labels, policy = node.labels, fleet.catalog.policy
    if labels.get(ALL_OPERANDS) == "false":
        return "all of its operands are switched off"
    if not _has_gpus(node, fleet):
        return "it has no GPU"
    has_mistake = any(
        each.severity is Severity.FAULT and each.key.endswith(PLUGINS) for each in fleet.flaws[node.name]
    )
    is_on = any(runs(plugin, labels, policy) for plugin in PLUGINS) or may_run(
        "device-plugin", labels, policy
    )
    # With the operator's plugin off in the whole cluster, capacity shows that another plugin serves the node.
    has_other_plugin = labels.get(keys.deploy_key("device-plugin")) == "true" and any(node.capacity.values())
    if node.is_managed and not is_on and not has_mistake and not has_other_plugin:
        is_for_vms = workload_of(labels, policy) != CONTAINER
        return (
            "it gives its GPUs to VMs by other means" if is_for_vms else "its device plugin is switched off"
        )
    return ""


def _has_gpus(node: Node, fleet: Fleet) -> bool:
    is_labelled = (
        node.labels.get(keys.GPU_PRESENT, "true" if keys.GPU_PRODUCT in node.labels else "") == "true"
    )
    return is_labelled or node.has_gpu_on_bus or bool(fleet.supplies[node.name].present)


def _broken_link(node: Node, fleet: Fleet) -> str:
    return next((link.brief for link in fleet.chains.get(node.name, Chain()).broken if link.stops_gpus), "")


def known_fault(node: Node, fleet: Fleet) -> str:
    """The deepest cause first: a wrong config shows as a broken pod too."""
    labels = node.labels
    if has_lost_nfd_label(node, fleet):
        return "it has lost the label by which the operator finds GPUs"
    if overlapping_drivers(node, fleet):
        return "several NVIDIADrivers select it"
    broken = next((link for link in fleet.chains.get(node.name, Chain()).broken if link.stops_gpus), None)
    if broken and (broken.has_own_cause or broken.operand not in (*PLUGINS, "operator-validator")):
        return broken.brief
    if abandoned := next((hold for hold in fleet.holds.get(node.name, ()) if hold.is_abandoned), None):
        return f"the {abandoned.pause.owner} has abandoned its pause"
    if mistake := next(filter(_may_stop_gpus, fleet.flaws[node.name]), None):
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


def _last_guess(node: Node, fleet: Fleet) -> str:
    # GFD gives a GPU in MIG mode no replica.
    is_mig_on = (node.labels.get(keys.GPU_REPLICAS), node.labels.get(keys.MIG_STRATEGY)) == ("0", "mixed")
    if is_mig_on and not published_profiles(node.labels):
        return f"MIG is on with no instance, and needs a layout in {keys.MIG_CONFIG}"
    if any(node.capacity.values()):
        return "its device plugin has stopped, or calls every GPU unhealthy"
    if node.is_managed and fleet.operator.is_absent:
        return "the cluster has no GPU Operator"
    if (health := node.conditions.get(HEALTHY_CONDITION)) and health.reason == "DriverNotReady":
        return "its agent finds no driver"
    return "no device plugin has registered a GPU"
