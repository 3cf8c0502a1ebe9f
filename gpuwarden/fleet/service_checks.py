"""Nodes that do not serve their GPUs, and the operands that are broken."""

from collections.abc import Iterator

from gpulabels.operands import WORKLOAD_OPERANDS, is_on
from gpuwarden.fleet.chain import Chain, Link
from gpuwarden.fleet.model import Fleet
from gpuwarden.fleet.nodes import Node
from gpuwarden.fleet.pods import DRIVER_MANAGER
from gpuwarden.fleet.problems import Problem, problem
from gpuwarden.fleet.service import State, is_cordoned_on_purpose, is_upgrading, service_of
from gpuwarden.fleet.supply import Supply
from gpuwarden.fleet.troubles import Symptom
from webhook.rules import AuditRule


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
                yield problem(rule, node.name, *describe(link, node, fleet))


def _is_driver_manager_looping(link: Link) -> bool:
    """The cordon may then be its own."""
    trouble = link.trouble
    return trouble is not None and (trouble.container, trouble.symptom) == (
        DRIVER_MANAGER,
        Symptom.CRASH_LOOP,
    )


def describe(link: Link, node: Node, fleet: Fleet) -> tuple[str, str]:
    """What is wrong, and the command that shows more."""
    if link.pod:
        return str(link), fleet.cures.look_at(link.pod)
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
        if service.state not in (State.NOT_SERVING, State.PARTLY_SERVING) or supply.resources is None:
            continue
        if not node.is_ready and fleet.clock.is_recent(node.started):
            continue  # It may be rebooting.
        what = (
            _shortage(supply) if service.is_open and supply.resources else f"it serves none of {_its(supply)}"
        )
        command = fleet.cures.gpuwarden("explain", node.name)
        yield problem(AuditRule.GPUS_NOT_OFFERED, node.name, f"{what}: {service.cause}", command)


def _its(supply: Supply) -> str:
    return f"its {supply.present} GPUs" if (supply.present or 0) > 1 else "its GPUs"


def _shortage(supply: Supply) -> str:
    counts = ", ".join(f"{count} of {wanted} {name}" for name, (count, wanted) in supply.shortfall.items())
    return f"it offers only {counts}"
