"""Nodes that do not serve their GPUs, and the operands that are broken."""

from collections.abc import Iterator
from dataclasses import replace

from gpuconfig.rules import AuditRule
from gpulabels.controller import SOFT
from gpulabels.operands import WORKLOAD_OPERANDS, is_on, setting_of
from gpuwarden.audit.finding import AuditFinding, Findings, finding, warning
from gpuwarden.fleet.clock import PATIENCE, in_utc
from gpuwarden.fleet.fleet import NodeView, NotChecked
from gpuwarden.fleet.gpu_counts import Supply
from gpuwarden.fleet.node_state import (
    NodeState,
    is_cordoned_on_purpose,
    known_fault,
)
from gpuwarden.fleet.operand_chain import PLUGINS, Link
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import DRIVER_MANAGER
from gpuwarden.objects.pod_status import Symptom


def broken_operands(view: NodeView) -> Findings:
    has_operands = view.known_pods is None and any(is_on(view.labels, name) for name in WORKLOAD_OPERANDS)
    if has_operands and not view.cluster.operator.is_absent:
        yield NotChecked("the operands' pods", view.cluster.why_no_pods)
    for link in view.chain.broken:
        if view.node.is_upgrading and link.stops_upgrade:
            continue  # `upgrade-stalled` reports it.
        if not is_cordoned_on_purpose(view) or _is_driver_manager_looping(link):
            rule = AuditRule.OPERAND_BROKEN if link.pod else AuditRule.OPERAND_MISSING
            make = warning if _validates_plugin_that_is_off(link, view.node) else finding
            yield make(rule, view.name, *describe(link, view))
    if view.holds and view.node.is_ready and not view.node.is_upgrading:
        yield from _slow_driver_manager(view)


def _slow_driver_manager(view: NodeView) -> Iterator[AuditFinding]:
    """It may rightly wait for jobs to end, but the node offers no GPU meanwhile."""
    for pod in view.pods:
        start = pod.trouble.runs_since if pod.trouble and pod.trouble.container == DRIVER_MANAGER else None
        if start and view.cluster.clock.now - start > PATIENCE:
            message = (
                f"{pod.operand}: the container {DRIVER_MANAGER} has run since {in_utc(start)}, "
                "and keeps the other operands paused: its log says what it waits for"
            )
            found = warning(AuditRule.OPERAND_BROKEN, view.name, message, view.cures.look_at(pod))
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


def describe(link: Link, view: NodeView) -> tuple[str, str]:
    """What is wrong, and the command that shows more."""
    if link.pod and _validates_plugin_that_is_off(link, view.node):
        why = "device-plugin is switched off here, so this step cannot pass, and no driver upgrade can end"
        return f"{link}. {why}", view.cures.look_at(link.pod)
    if link.pod:
        return str(link), view.cures.look_at(link.pod)
    if link.operand == "driver" and view.lacks_driver_object:
        command = view.cures.kubectl("describe", "nvidiadrivers.nvidia.com")
        return f"{link}. No NVIDIADriver selects the node", command
    own = [each for each in view.cluster.daemon_sets or () if each.operand == link.operand]
    names = [each.name for each in own]
    command = view.cures.kubectl("describe", "daemonsets", "-n", view.cures.namespace, *names)
    # Kubernetes lets every DaemonSet past its own taints.
    hard = [
        each
        for each in view.node.taints
        if each.effect != SOFT and not each.key.startswith("node.kubernetes.io/")
    ]
    barring = next(
        (taint for taint in hard if own and not any(taint.is_tolerated_by(each.tolerations) for each in own)),
        None,
    )
    return (f"{link}. Its DaemonSet does not tolerate the taint {barring}" if barring else str(link)), command


def gpus_on_offer(view: NodeView) -> Findings:
    if view.uses_dra and view.cluster.slices is None:
        yield NotChecked("the GPUs of nodes that use DRA", "their ResourceSlices are not known")
    service = view.service
    supply = service.supply
    if service.state not in (NodeState.NOT_SERVING, NodeState.PARTLY_SERVING) or supply.resources is None:
        return
    if not view.node.is_ready and view.is_new:
        return  # It may be rebooting.
    what = _shortage(supply) if service.is_open and supply.resources else f"it serves none of {_its(supply)}"
    command = _next_step(view)
    yield finding(AuditRule.GPUS_NOT_OFFERED, view.name, f"{what}: {service.cause}", command)


def _next_step(view: NodeView) -> str:
    """A known cause has a finding and a cure of its own, which `explain` shows."""
    if not view.node.is_ready:
        return view.cures.kubectl("describe", "node", view.name)
    if view.broken_link or (view.service.state is NodeState.NOT_SERVING and known_fault(view)):
        return view.cures.gpuwarden("explain", view.name)
    pods = view.pods
    if plugin := next((pod for pod in pods if pod.operand in PLUGINS and not pod.is_mps_daemon), None):
        return view.cures.kubectl("logs", "-n", view.cures.namespace, plugin.name, "--all-containers")
    return view.cures.pods_on(view.name)


def _its(supply: Supply) -> str:
    return f"its {supply.present} GPUs" if (supply.present or 0) > 1 else "its GPUs"


def _shortage(supply: Supply) -> str:
    counts = ", ".join(f"{count} of {wanted} {name}" for name, (count, wanted) in supply.shortfall.items())
    return f"it offers only {counts}"
