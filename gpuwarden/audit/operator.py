"""The operator's own objects, and the nodes that it has lost sight of."""

from collections.abc import Iterator

from gpuconfig.cluster_policy import runs
from gpuconfig.rules import AuditRule
from gpulabels.keys import DEPLOY_PREFIX, GPU_COUNT, GPU_PRESENT, UPGRADE_STATE, number_in
from gpulabels.operands import ALL_OPERANDS
from gpulabels.upgrade import STATES_UNDER_WAY, UPGRADE_REQUIRED
from gpuwarden.audit.finding import Problem, problem, warning
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.operand_chain import Chain
from gpuwarden.objects.node import Node
from kubeio.logs import shorten
from kubeio.objects import dig, listed, moment

_NFD_LABELS = tuple(f"feature.node.kubernetes.io/pci-{name}10de.present" for name in ("", "0300_", "0302_"))
_DRIVER_OWNER = "nvidia.com/gpu-operator.driver.owner"


def has_lost_nfd_label(node: Node, fleet: Fleet) -> bool:
    labels = node.labels
    if labels.get(GPU_PRESENT) == "true" or labels.get(ALL_OPERANDS) == "false":
        return False
    if any(node.all_labels.get(key) == "true" for key in _NFD_LABELS):
        return False
    has_gpus = node.has_gpu_on_bus or number_in(labels, GPU_COUNT) or any(node.capacity.values())
    # A node that the operator has never labelled may be served by another plugin on purpose.
    is_unserved = fleet.catalog.policy is not None and fleet.supplies[node.name].resources == {}
    return bool(has_gpus) and (
        labels.get(GPU_PRESENT) == "false" or (is_unserved and not fleet.clock.is_recent(node.started))
    )


def overlapping_drivers(node: Node, fleet: Fleet) -> list[str]:
    policy = fleet.catalog.policy
    is_in_use = policy is None or dig(policy.spec, "driver", "useNvidiaDriverCRD") is True
    drivers = fleet.drivers_of(node) if is_in_use and runs("driver", node.labels, None) else []
    is_settled = _DRIVER_OWNER in node.labels and all(each.is_ready for each in drivers)
    return sorted(each.name for each in drivers) if len(drivers) > 1 and not is_settled else []


def nodes_of_the_operator(fleet: Fleet) -> Iterator[Problem]:
    for node in fleet.nodes:
        if has_lost_nfd_label(node, fleet):
            message = (
                f"it has GPUs, but not {_NFD_LABELS[0]} or its two other spellings, so the operator runs "
                "nothing on it: look at its NFD worker, and at that worker's sources.pci.deviceLabelFields"
            )
            command = fleet.cures.kubectl("get", "pods", "-A", f"--field-selector=spec.nodeName={node.name}")
            yield problem(AuditRule.NFD_LABEL_LOST, node.name, message, command)
        if names := overlapping_drivers(node, fleet):
            message = (
                f"the NVIDIADrivers {shorten(' and '.join(names), 200)} each select it, so the operator "
                "installs no driver: make their nodeSelectors exclude each other"
            )
            command = fleet.cures.kubectl("describe", "nvidiadrivers.nvidia.com", *names)
            yield problem(AuditRule.DRIVERS_OVERLAP, node.name, message, command)


def labels_without_operator(fleet: Fleet) -> Iterator[Problem]:
    labelled = [node for node in fleet.nodes if node.starting_labels]
    if not labelled or fleet.operator.namespace or fleet.catalog.policy:
        return
    if not fleet.operator.is_absent:
        fleet.could_not_check("whether the deploy labels are left over", fleet.operator.problem)
        return
    for node in labelled:
        operands = ", ".join(key.removeprefix(DEPLOY_PREFIX) for key in node.starting_labels)
        message = (
            f"no GPU Operator was found, but deploy labels are left for {operands}: remove them, "
            "unless a DaemonSet of your own selects nodes by them"
        )
        command = fleet.cures.relabel(node.name, dict.fromkeys(node.starting_labels))
        yield problem(AuditRule.OPERATOR_MISSING, node.name, message, command)


def cluster_policy(fleet: Fleet) -> Iterator[Problem]:
    """It is not ready while any operand's pod is not, which is often no fault."""
    policy = fleet.catalog.policy
    if policy is None or policy.status.get("state") != "notReady":
        return
    conditions = listed(policy.status, "conditions")
    error = next(
        (each for each in conditions if (dig(each, "type"), dig(each, "status")) == ("Error", "True")), None
    )
    is_of_pods = dig(error, "reason") in (None, "OperandNotReady")
    if is_of_pods and (
        fleet.clock.is_recent(moment(error, "lastTransitionTime")) or _is_any_on_its_way(fleet)
    ):
        return
    detail = shorten(str(dig(error, "message") or "an operand's pod is not ready"), 300)
    is_explained = is_of_pods and (
        not fleet.is_whole or any(_may_hold_it_up(node, fleet) for node in fleet.nodes)
    )
    command = fleet.cures.kubectl("describe", "clusterpolicies.nvidia.com", policy.name)
    yield (warning if is_explained else problem)(
        AuditRule.CLUSTER_POLICY_NOT_READY, policy.name, f"it is notReady: {detail}", command, "ClusterPolicy"
    )


def _may_hold_it_up(node: Node, fleet: Fleet) -> bool:
    return not node.is_ready or node.is_cordoned or bool(fleet.chains.get(node.name, Chain()).broken)


def _is_any_on_its_way(fleet: Fleet) -> bool:
    return any(
        fleet.clock.is_recent(node.started)
        or fleet.chains.get(node.name, Chain()).is_settling
        or fleet.managers_at_work(node)
        or node.labels.get(UPGRADE_STATE) in (UPGRADE_REQUIRED, *STATES_UNDER_WAY)
        for node in fleet.nodes
    )
