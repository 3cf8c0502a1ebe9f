"""Everything about one node, as JSON or for a person."""

from collections.abc import Iterator

import msgspec
from rich.console import Console

from gpuconfig.rules import AuditRule
from gpulabels import keys
from gpulabels.agent import OWN_CONDITIONS
from gpulabels.controller import HANDS_OFF_ANNOTATION
from gpulabels.settings import STATE_KEY_OF
from gpulabels.upgrade import UPGRADE_REQUIRED
from gpuwarden.audit.run import NODE_CHECKS, audit_of
from gpuwarden.fleet.clock import in_utc
from gpuwarden.fleet.fleet import Fleet, NodeView
from gpuwarden.fleet.node_state import NodeState, Service
from gpuwarden.fleet.operand_states import DOES_NOT_APPLY, operand_reasons
from gpuwarden.fleet.quarantine import CORDON, awaits_release, describe_closure, seems_closed_by
from gpuwarden.objects.agent_record import faults_on, in_brief
from gpuwarden.objects.controller_record import record_on
from gpuwarden.objects.node import Node
from gpuwarden.objects.rollout_record import as_arguments, rollout_on
from gpuwarden.rollout.progress import detail_of
from gpuwarden.views.audit import details_of, item_of, not_checked_json
from gpuwarden.views.failure import failure_json, pod_lines
from gpuwarden.views.node_fields import node_fields
from gpuwarden.views.repairs import is_in_repair, repair_in_brief, repairs_among
from gpuwarden.views.terminal import STATE_STYLES, Command, Detail, headline, plain, say, section, table
from kubeio.logs import shown
from kubeio.objects import Json

_FORMAT_VERSION = 1


def explanation_of(fleet: Fleet) -> Json:
    """For a fleet of one node."""
    audit, (view,) = audit_of(fleet, NODE_CHECKS), fleet.views
    node, service = view.node, audit.services()[view.name]
    reasons = operand_reasons(node.labels, view.policy, view.known_pods)
    return {
        "version": _FORMAT_VERSION,
        "node": node.name,
        "summary": _summary(node.name, service),
        "state": service.state,
        "cause": service.cause or None,
        "failure": failure_json(node, fleet.cluster.impacts.get(node.name)),
        "gpus": {
            "present": service.supply.present,
            "onOffer": service.gpus_on_offer,
            "resources": service.supply.resources,
        },
        "product": node.labels.get(keys.GPU_PRODUCT),
        "managedByOperator": node.is_managed,
        "workload": view.workload if node.is_managed else None,
        "ready": node.ready.status if node.ready else None,
        "cordoned": node.is_cordoned,
        "taints": list(map(str, node.taints)),
        "allocatable": node.allocatable,
        "operands": [reason._asdict() for reason in reasons] if node.is_managed else [],
        "pauses": list(map(str, view.holds)),
        "config": list(_configs(node)),
        "agent": list(_conditions(node)),
        "faults": msgspec.to_builtins(faults_on(node)),
        "controller": list(_acts_of_controller(view)),
        "findings": [{"rule": each.rule, **item_of(each)} for each in audit.findings],
        **not_checked_json(audit.not_checked, **node_fields(view)),
    }


def _summary(name: str, service: Service) -> str:
    supply = service.supply
    gpus = f"its {supply.present} physical GPU{'s' * (supply.present != 1)}" if supply.present else "its GPUs"
    if service.state is NodeState.UNKNOWN:
        return f"Whether {name} serves {gpus} cannot be told, because {service.cause}."
    if not service.is_open or not supply.resources:
        return f"{name} does not serve {gpus}, because {service.cause}."
    share = f"{supply.offered} of " if supply.present else "some of " if supply.shortfall else ""
    resources = ", ".join(f"{count} {resource}" for resource, count in supply.resources.items())
    if supply.kept_back:
        resources += f", and its plugin was told to keep {supply.kept_back} back"
    joint = "because" if service.state is NodeState.PARTLY_SERVING else "but"
    verb = "still offers" if service.state in (NodeState.DEGRADED, NodeState.FAILED) else "serves"
    return f"{name} {verb} {share}{gpus}, as {resources}" + (
        f", {joint} {service.cause}." if service.cause else "."
    )


def print_told(console: Console, told: Json, own_command: str) -> None:
    """A cure that is `own_command` would only lead back here."""
    headline(console, told["summary"], STATE_STYLES[told["state"]])
    if failure := told["failure"]:
        section(console, "Fault", failure["fault"])
        section(console, "Pods hit", pod_lines(failure))
        # Its first line is GPUHealthy, and its last are the faults.
        told = told | {"agent": told["agent"][1 : len(told["agent"]) - len(told["faults"])]}
    section(console, "Node", _facts(told))
    if shown_operands := [each for each in told["operands"] if each["state"] != DOES_NOT_APPLY]:
        operands = table("Operand", "State", "Why")
        for reason in shown_operands:
            operands.add_row(*map(plain, reason.values()))
        say(console)
        console.print(operands)
    if folded := len(told["operands"]) - len(shown_operands):
        say(console, f"{folded} more operands do not apply to this node; -o json says why.", "dim")
    for heading in ("Pauses", "Config", "Agent", "Controller"):
        section(console, heading, told[heading.lower()])
    findings = [
        line
        for each in told["findings"]
        for line in (
            f"{each['severity']} [{each['rule']}] {_subject(each)}{_message(each, told)}",
            *map(Detail, details_of(each)),
            Command(f"    {each['command']}"),
        )
        if line != f"    {own_command}"
    ]
    section(console, "Findings", findings or ["none"])
    section(console, "Not checked", told["notChecked"])


def _message(finding: Json, told: Json) -> str:
    is_told = told["failure"] and finding["rule"] == AuditRule.GPU_UNHEALTHY
    return "see the fault above" if is_told else str(finding["message"])


def _subject(finding: Json) -> str:
    return "" if finding["kind"] == "Node" else f"{finding['kind']} {finding['name']}: "


def _facts(told: Json) -> Iterator[str]:
    manager = (
        f"{told['workload']} workload" if told["managedByOperator"] else "no GPU Operator manages this node"
    )
    yield f"{told['product'] or 'GPU model unknown'}, {manager}"
    yield f"Ready: {told['ready'] or 'not reported'}"
    yield f"Cordoned: {'yes' if told['cordoned'] else 'no'}"
    yield f"Taints: {', '.join(told['taints']) or 'none'}"
    counts = ", ".join(f"{count} {name}" for name, count in (told["allocatable"] or {}).items())
    yield f"Allocatable: {'not reported' if told['allocatable'] is None else counts or 'no GPU resource'}"


def _configs(node: Node) -> Iterator[str]:
    for key, state_key in STATE_KEY_OF.items():
        desired, state = node.labels.get(key), node.labels.get(state_key)
        if desired is not None or state is not None:
            yield f"{key}: desired {shown(desired)}, state {shown(state)}"
    if (desired := node.labels.get(keys.PLUGIN_CONFIG)) is not None:
        yield f"{keys.PLUGIN_CONFIG}: desired {shown(desired)}; the plugin reports no state"
    if state := node.labels.get(keys.UPGRADE_STATE):
        queued = ", queued until an upgrade slot is free" if state == UPGRADE_REQUIRED else ""
        yield f"{keys.UPGRADE_STATE}: {shown(state)}{queued}"


def _conditions(node: Node) -> Iterator[str]:
    for name in OWN_CONDITIONS:
        if condition := node.conditions.get(name):
            when = f" (as of {condition.heartbeat.isoformat()})" if condition.heartbeat else ""
            yield f"{name} is {condition.status}: {condition.message}{when}"
    yield from (f"{in_brief(fault)}, since {in_utc(fault.since)}" for fault in faults_on(node))


def _closure_in_brief(node: Node) -> str:
    """Without its cause, which is told at the top."""
    how, closure = seems_closed_by(node), record_on(node).closed
    when = f" at {in_utc(closure.at)}" if closure else ""
    return f"the controller closed it with {'a cordon' if how == CORDON else f'a {how} taint'}{when}"


def _acts_of_controller(view: NodeView) -> Iterator[str]:
    node, record = view.node, record_on(view.node)
    if closure := describe_closure(node):
        yield _closure_in_brief(node) if node.has_failed else closure
        if awaits_release(node) and not is_in_repair(node):
            yield "only `gpuwarden release` reopens it"
    elif record.reopened_at:
        yield f"it was reopened at {in_utc(record.reopened_at)}"
    yield from map(repair_in_brief, repairs_among([node]))
    if (rollout := rollout_on(node)) and rollout.is_open:
        stage = f"it is {rollout.stage} in a rollout of {as_arguments(rollout.target)}"
        yield ": ".join(filter(None, [stage, detail_of(view, rollout)]))
    if node.has_startup_taint and not record.opened:
        lacks = "; ".join(view.missing)
        yield f"the start-up taint waits, as {lacks}" if lacks else "it passes every test of a new node"
    if opening := record.opened:
        late = f", at the deadline, although {opening.missing}" if opening.missing else ""
        yield f"the start-up taint was removed at {in_utc(opening.at)}{late}"
    for lift in record.lifts:
        yield f"{lift.pause} was lifted at {in_utc(lift.at)}"
    if HANDS_OFF_ANNOTATION in node.annotations:
        yield f"it leaves this node alone, because of the annotation {HANDS_OFF_ANNOTATION}"
