"""Nodes that do not serve their GPUs, and the operands that are broken."""

from collections.abc import Iterator
from dataclasses import replace

from gpuconfig.rules import AuditRule
from gpulabels.operands import WORKLOAD_OPERANDS, is_on, setting_of
from gpuwarden.audit.finding import Problem, problem, warning
from gpuwarden.fleet.clock import PATIENCE, in_utc
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.gpu_counts import Supply
from gpuwarden.fleet.node_state import (
    NodeState,
    is_cordoned_on_purpose,
    is_upgrading,
    known_fault,
    service_of,
)
from gpuwarden.fleet.operand_chain import PLUGINS, Chain, Link
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import DRIVER_MANAGER
from gpuwarden.objects.pod_status import Symptom


def operands(fleet: Fleet) -> Iterator[Problem]:
    has_operands = any(is_on(node.labels, name) for node in fleet.nodes for name in WORKLOAD_OPERANDS)
    if has_operands and fleet.operand_pods[0] is None and not fleet.operator.is_absent:
        fleet.could_not_check("the operands' pods", fleet.operand_pods[1])
    for node in fleet.nodes:
        for link in fleet.chains.get(node.name, Chain()).broken:
            if is_upgrading(node) and link.stops_upgrade:
                continue  # `upgrade-stalled` reports it.
            if not is_cordoned_on_purpose(node, fleet) or _is_driver_manager_looping(link):
                rule = AuditRule.OPERAND_BROKEN if link.pod else AuditRule.OPERAND_MISSING
                make = warning if _validates_plugin_that_is_off(link, node) else problem
                yield make(rule, node.name, *describe(link, node, fleet))
        if fleet.holds.get(node.name) and node.is_ready and not is_upgrading(node):
            yield from _slow_driver_manager(node, fleet)


def _slow_driver_manager(node: Node, fleet: Fleet) -> Iterator[Problem]:
    """It may rightly wait for jobs to end, but the node offers no GPU meanwhile."""
    for pod in (fleet.operand_pods[0] or {}).get(node.name, ()):
        start = pod.trouble.runs_since if pod.trouble and pod.trouble.container == DRIVER_MANAGER else None
        if start and fleet.clock.now - start > PATIENCE:
            message = (
                f"{pod.operand}: the container {DRIVER_MANAGER} has run since {in_utc(start)}, "
                "and keeps the other operands paused: its log says what it waits for"
            )
            found = warning(AuditRule.OPERAND_BROKEN, node.name, message, fleet.cures.look_at(pod))
            yield replace(found, cause="the driver manager has been at work for over an hour")


def _validates_plugin_that_is_off(link: Link, node: Node) -> bool:
    is_at_plugin = link.trouble is not None and link.trouble.container == "plugin-validation"
    return is_at_plugin and setting_of(node.labels, "device-plugin") == "false"


def _is_driver_manager_looping(link: Link) -> bool:
    """The cordon may then be its own."""
    trouble = link.trouble
    return trouble is not None and (trouble.container, trouble.symptom) == (
        DRIVER_MANAGER,
        Symptom.CRASH_LOOP,
    )


def describe(link: Link, node: Node, fleet: Fleet) -> tuple[str, str]:
    """What is wrong, and the command that shows more."""
    if link.pod and _validates_plugin_that_is_off(link, node):
        why = "device-plugin is switched off here, so this step cannot pass, and no driver upgrade can end"
        return f"{link}. {why}", fleet.cures.look_at(link.pod)
    if link.pod:
        return str(link), fleet.cures.look_at(link.pod)
    if link.operand == "driver" and fleet.lacks_driver_object(node):
        command = fleet.cures.kubectl("describe", "nvidiadrivers.nvidia.com")
        return f"{link}. No NVIDIADriver selects the node", command
    own = [each for each in fleet.daemon_sets if each.operand == link.operand]
    names = [each.name for each in own]
    command = fleet.cures.kubectl("describe", "daemonsets", "-n", fleet.cures.namespace, *names)
    # Kubernetes lets every DaemonSet past its own taints.
    hard = [
        each
        for each in node.taints
        if each.effect != "PreferNoSchedule" and not each.key.startswith("node.kubernetes.io/")
    ]
    barring = next(
        (taint for taint in hard if own and not any(taint.is_tolerated_by(each.tolerations) for each in own)),
        None,
    )
    return (f"{link}. Its DaemonSet does not tolerate the taint {barring}" if barring else str(link)), command


def gpus_on_offer(fleet: Fleet) -> Iterator[Problem]:
    for node in fleet.nodes:
        service = service_of(node, fleet)
        supply = service.supply
        if service.state not in (NodeState.NOT_SERVING, NodeState.PARTLY_SERVING) or supply.resources is None:
            continue
        if not node.is_ready and fleet.clock.is_recent(node.started):
            continue  # It may be rebooting.
        what = (
            _shortage(supply) if service.is_open and supply.resources else f"it serves none of {_its(supply)}"
        )
        command = _next_step(node, service.cause, fleet)
        yield problem(AuditRule.GPUS_NOT_OFFERED, node.name, f"{what}: {service.cause}", command)


def _next_step(node: Node, cause: str, fleet: Fleet) -> str:
    """A known cause has a finding and a cure of its own, which `explain` shows."""
    if not node.is_ready:
        return fleet.cures.kubectl("describe", "node", node.name)
    if cause == known_fault(node, fleet):
        return fleet.cures.gpuwarden("explain", node.name)
    pods = (fleet.operand_pods[0] or {}).get(node.name, ())
    if plugin := next((pod for pod in pods if pod.operand in PLUGINS and not pod.is_mps_daemon), None):
        return fleet.cures.kubectl("logs", "-n", fleet.cures.namespace, plugin.name, "--all-containers")
    return fleet.cures.kubectl("get", "pods", "-A", f"--field-selector=spec.nodeName={node.name}")


def _its(supply: Supply) -> str:
    return f"its {supply.present} GPUs" if (supply.present or 0) > 1 else "its GPUs"


def _shortage(supply: Supply) -> str:
    counts = ", ".join(f"{count} of {wanted} {name}" for name, (count, wanted) in supply.shortfall.items())
    return f"it offers only {counts}"
