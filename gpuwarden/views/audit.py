"""An audit's findings, grouped by rule, as JSON or as a table."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from gpuwarden.audit.finding import AuditFinding
from gpuwarden.audit.grouping import by_cause
from gpuwarden.audit.run import Audit
from gpuwarden.fleet.fleet import NotChecked
from gpuwarden.fleet.node_state import Service
from gpuwarden.views.terminal import Command, badge, counted, plain, say, section, table
from kubeio.logs import named
from kubeio.objects import Json

_FORMAT_VERSION = 1
_MOST_SHOWN = 10
# Below this, a cloud's node names leave no room for the finding beside them.
_LEAST_WIDTH_OF_FOUR_COLUMNS = 130


def _by_rule(findings: Sequence[AuditFinding]) -> dict[str, list[AuditFinding]]:
    groups: dict[str, list[AuditFinding]] = {}
    for finding in findings:
        groups.setdefault(finding.rule, []).append(finding)
    return groups


def item_of(finding: AuditFinding) -> Json:
    found = finding.diagnosis
    costs = f"it keeps {named(finding.costs)} from serving" if finding.costs else None
    return {
        **{name: getattr(finding, name) for name in ("kind", "name", "severity", "message", "command")},
        "effect": costs or (finding.effect if finding.effect not in finding.message else None),
        "diagnosis": {"id": found.id, "cause": found.cause, "cure": found.cure} if found.id else None,
        "evidence": [each._asdict() for each in found.quotes],
        "setApartBy": finding.set_apart_by or None,
        "facts": (finding.facts or {}) | ({"nodesAffected": list(finding.costs)} if finding.costs else {}),
    }


def not_checked_json(gaps: Sequence[NotChecked], **facts: object) -> Json:
    """The end of a document: what was not checked, and the fields for its sentences."""
    return {
        "notChecked": list(map(str, gaps)),
        "facts": facts | {"notChecked": [each._asdict() for each in gaps]},
    }


def details_of(item: Json) -> Iterator[str]:
    """The lines below a finding's message. What others wrote stands after a `>`."""
    if item["effect"]:
        yield f"Effect: {item['effect']}."
    if found := item["diagnosis"]:
        yield f"Cause: {found['cause']}."
        yield f"Cure: {found['cure']}"
    yield from (f"> {each['source']}: {each['text']}" for each in item["evidence"])
    if item["setApartBy"]:
        yield f"Unlike the nodes that work: {item['setApartBy']}."


def service_json(service: Service) -> Json:
    return {
        "state": service.state,
        "gpusPresent": service.supply.present,
        "gpusOnOffer": service.gpus_on_offer,
    }


def as_json(audit: Audit) -> Json:
    fleet = audit.fleet
    numbers = {id(each): number for number, group in enumerate(audit.causes, 1) for each in group}
    accused = {each.name for each in audit.findings if each.kind == "Node"}
    nodes = {view.name: service_json(view.service) for view in fleet.views if view.name in accused}
    return {
        "version": _FORMAT_VERSION,
        "operatorNamespace": fleet.cluster.operator.namespace,
        "checked": {"nodes": len(fleet.nodes), "nodePools": len(fleet.templates)},
        "faults": audit.faults,
        "warnings": audit.warnings,
        "findings": [
            {
                "rule": rule,
                "severity": group[0].severity,
                "nodes": sorted({each.name for each in group if each.kind == "Node"}),
                "items": [item_of(each) | {"group": numbers[id(each)]} for each in group],
            }
            for rule, group in _by_rule(audit.findings).items()
        ],
        **not_checked_json(audit.not_checked, nodes=nodes),
    }


def print_report(console: Console, audit: Audit) -> None:
    narrow = console.width < _LEAST_WIDTH_OF_FOUR_COLUMNS
    findings = table("Rule", "Finding") if narrow else table("Rule", "Severity", "Where", "Finding")
    commands: list[str] = []
    for rule, group in _by_rule(audit.findings).items():
        rows = by_cause(group)
        for equal in rows[:_MOST_SHOWN]:
            places = [each.name if each.kind == "Node" else f"{each.kind} {each.name}" for each in equal]
            severity, where = badge(equal[0].severity), plain(*_first(places), style="cyan")
            item = item_of(equal[0])
            differs = any(
                (each.message, each.effect) != (equal[0].message, equal[0].effect) for each in equal
            )
            lines = [f"As on {equal[0].name}: " * differs + item["message"], *details_of(item)]
            if narrow:
                findings.add_row(_below(plain(rule), severity), _below(where, plain(*lines, "")))
            else:
                findings.add_row(plain(rule), severity, where, plain(*lines))
        if hidden := sum(map(len, rows[_MOST_SHOWN:])):
            findings.add_row(plain(rule), *([] if narrow else [""]), plain(_more(hidden)))
        commands += [f"# {rule}", *_first(list(dict.fromkeys(each.command for each in group)), "# ")]
    if audit.findings:
        console.print(findings)
    section(console, "Cures", map(Command, commands))
    section(console, "Not checked", map(str, audit.not_checked))
    if audit.findings or audit.not_checked:
        say(console)
    fleet, faults = audit.fleet, audit.faults
    pools = f" and {counted(len(fleet.templates), 'template')}" if fleet.templates else ""
    pools += f" and {counted(len(fleet.cluster.pools), 'pool')}" if fleet.cluster.pools else ""
    found = f"{counted(faults, 'fault')}, {counted(audit.warnings, 'warning')}"
    say(console, f"{counted(len(fleet.nodes), 'node')}{pools} checked: {found}.", "bold")


def _below(*parts: Text) -> Text:
    return Text("\n").join(parts)


def _first(lines: list[str], prefix: str = "") -> list[str]:
    hidden = len(lines) - _MOST_SHOWN
    return [*lines[:_MOST_SHOWN], prefix + _more(hidden)] if hidden > 0 else lines


def _more(count: int) -> str:
    return f"and {count:,} more (-o json)"
