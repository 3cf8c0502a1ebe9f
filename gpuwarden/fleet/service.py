"""Whether a node serves its GPUs, and if it does not, the one cause to look at first."""

from dataclasses import dataclass
from enum import StrEnum

from gpulabels import keys
from gpulabels.agent import HEALTHY_CONDITION
from gpulabels.deploy import Pause
from gpulabels.managers import FAILED, MANAGERS
from gpulabels.mig import INVALID
from gpulabels.operands import ALL_OPERANDS, CONTAINER, VM_PASSTHROUGH
from gpulabels.upgrade import STATES_UNDER_WAY, UPGRADE_FAILED
from gpuwarden.fleet.chain import PLUGINS, Chain
from gpuwarden.fleet.model import Fleet
from gpuwarden.fleet.nodes import Node
from gpuwarden.fleet.operator_checks import has_lost_nfd_label, overlapping_drivers
from gpuwarden.fleet.supply import Supply
from webhook.outcomes import Severity
from webhook.policy.cluster_policy import may_run, runs, workload_of


class State(StrEnum):
    """From the best to the worst."""

    SERVING = "serving"
    OPTED_OUT = "opted-out"
    UNKNOWN = "unknown"
    STARTING = "starting"
    CORDONED = "cordoned"
    UPGRADING = "upgrading"
    PAUSED = "paused"
    PARTLY_SERVING = "partly-serving"
    NOT_SERVING = "not-serving"
    FAILED = "failed"


@dataclass(frozen=True)
class Service:
    state: State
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
        return self.state in (State.SERVING, State.PARTLY_SERVING)


def service_of(node: Node, fleet: Fleet) -> Service:
    supply = fleet.supplies[node.name]
    state, cause = _out_of_service(node, fleet) or _by_supply(node, supply, fleet)
    return Service(state, supply, cause, node.is_ready and not node.is_cordoned)


def is_upgrading(node: Node) -> bool:
    return node.labels.get(keys.UPGRADE_STATE) in STATES_UNDER_WAY


def is_cordoned_on_purpose(node: Node, fleet: Fleet) -> bool:
    """The upgrade controller and the driver manager cordon nodes too."""
    by_driver_manager = any(hold.pause is Pause.DRIVER for hold in fleet.holds.get(node.name, ()))
    by_upgrade = is_upgrading(node) or node.labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED
    return node.is_cordoned and not by_driver_manager and not by_upgrade


def _out_of_service(node: Node, fleet: Fleet) -> tuple[State, str] | None:
    """What holds whatever the node's resources say."""
    if node.has_failed:
        return (
            State.FAILED,
            f"a GPU has failed ({node.conditions[HEALTHY_CONDITION].reason or 'GPUHealthy is False'})",
        )
    broken = _broken_link(node, fleet)
    if is_upgrading(node):
        return (
            State.UPGRADING,
            f"its driver upgrade is stalled: {broken}" if broken else "its driver is being upgraded",
        )
    if is_cordoned_on_purpose(node, fleet):
        return State.CORDONED, "it is cordoned"
    is_unaffected = fleet.supplies[node.name].is_complete and not node.is_cordoned
    if (managers := fleet.managers_at_work(node)) and not is_unaffected:
        return State.PAUSED, broken or f"the {managers[0].owner} is at work"
    if not node.is_ready:
        is_starting = fleet.clock.is_recent(node.created)
        return (State.STARTING, "it is starting") if is_starting else (State.NOT_SERVING, "it is not Ready")
    if node.is_cordoned:
        return State.NOT_SERVING, _fault(node, fleet) or "it is cordoned"
    return None


def _by_supply(node: Node, supply: Supply, fleet: Fleet) -> tuple[State, str]:
    if supply.is_complete:
        return State.SERVING, ""
    if not supply.resources and not has_lost_nfd_label(node, fleet) and (why := _opted_out(node, fleet)):
        return State.OPTED_OUT, why
    fault, chain = _fault(node, fleet), fleet.chains.get(node.name, Chain())
    if supply.resources is None:
        return (
            (State.NOT_SERVING, fault)
            if _broken_link(node, fleet)
            else (State.UNKNOWN, "its resources are not known")
        )
    if not _broken_link(node, fleet) and (chain.is_settling or fleet.clock.is_recent(node.started)):
        return State.STARTING, fault or "it is starting"
    if supply.resources:
        has_withdrawn = any(node.capacity.get(name, 0) > count for name, count in supply.resources.items())
        cause = (
            "the device plugin has withdrawn some as unhealthy"
            if has_withdrawn
            else "the driver lists too few"
        )
        return State.PARTLY_SERVING, _broken_link(node, fleet) or cause
    if not fault and workload_of(node.labels, fleet.catalog.policy) == VM_PASSTHROUGH:
        return State.OPTED_OUT, "it passes its GPUs through to VMs"
    return State.NOT_SERVING, fault or _last_guess(node, fleet)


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
    if node.is_managed and not is_on and not has_mistake:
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


def _fault(node: Node, fleet: Fleet) -> str:
    """The deepest cause first: a wrong config shows as a broken pod too."""
    labels = node.labels
    if has_lost_nfd_label(node, fleet):
        return "it has lost the label by which the operator finds GPUs"
    if overlapping_drivers(node, fleet):
        return "several NVIDIADrivers select it"
    broken = next((link for link in fleet.chains.get(node.name, Chain()).broken if link.stops_gpus), None)
    if broken and broken.operand not in (*PLUGINS, "operator-validator"):
        return broken.brief
    if abandoned := next((hold for hold in fleet.holds.get(node.name, ()) if hold.is_abandoned), None):
        return f"the {abandoned.pause.owner} has abandoned its pause"
    if mistake := next((each for each in fleet.flaws[node.name] if each.severity is Severity.FAULT), None):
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


def _last_guess(node: Node, fleet: Fleet) -> str:
    if any(node.capacity.values()):
        return "its device plugin has stopped, or calls every GPU unhealthy"
    if node.is_managed and fleet.operator.is_absent:
        return "the cluster has no GPU Operator"
    if (health := node.conditions.get(HEALTHY_CONDITION)) and health.reason == "DriverNotReady":
        return "its agent finds no driver"
    return "no device plugin has registered a GPU"
