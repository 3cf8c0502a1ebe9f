"""An audit's findings, grouped by rule, as JSON or as a table."""

from collections.abc import Sequence

from rich.console import Console, Group

from gpuwarden.audit.finding import AuditFinding
from gpuwarden.audit.run import Audit
from gpuwarden.views.terminal import Command, badge, counted, plain, say, section, table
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
    return {name: getattr(finding, name) for name in ("kind", "name", "severity", "message", "command")}


def as_json(audit: Audit) -> Json:
    fleet, faults = audit.fleet, audit.faults
    return {
        "version": _FORMAT_VERSION,
        "operatorNamespace": fleet.cluster.operator.namespace,
        "checked": {"nodes": len(fleet.nodes), "nodePools": len(fleet.templates)},
        "faults": faults,
        "warnings": len(audit.findings) - faults,
        "findings": [
            {
                "rule": rule,
                "severity": group[0].severity,
                "nodes": sorted({each.name for each in group if each.kind == "Node"}),
                "items": [item_of(each) for each in group],
            }
            for rule, group in _by_rule(audit.findings).items()
        ],
        "notChecked": list(audit.not_checked),
    }


def print_report(console: Console, audit: Audit) -> None:
    narrow = console.width < _LEAST_WIDTH_OF_FOUR_COLUMNS
    findings = table("Rule", "Finding") if narrow else table("Rule", "Severity", "Where", "Finding")
    findings.columns[0].no_wrap = True
    commands: list[str] = []
    for rule, group in _by_rule(audit.findings).items():
        rows: dict[str, list[AuditFinding]] = {}
        for finding in group:
            rows.setdefault(finding.message, []).append(finding)
        for message, equal in list(rows.items())[:_MOST_SHOWN]:
            places = [each.name if each.kind == "Node" else f"{each.kind} {each.name}" for each in equal]
            severity, where = badge(equal[0].severity), plain(*_first(places), style="cyan")
            if narrow:
                findings.add_row(Group(plain(rule), severity), Group(where, plain(message, "")))
            else:
                findings.add_row(plain(rule), severity, where, plain(message))
        if hidden := sum(map(len, list(rows.values())[_MOST_SHOWN:])):
            findings.add_row(plain(rule), *([] if narrow else [""]), plain(_more(hidden)))
        commands += [f"# {rule}", *_first(list(dict.fromkeys(each.command for each in group)), "# ")]
    if audit.findings:
        console.print(findings)
    section(console, "Cures", map(Command, commands))
    section(console, "Not checked", audit.not_checked)
    if audit.findings or audit.not_checked:
        say(console)
    fleet, faults = audit.fleet, audit.faults
    pools = f" and {counted(len(fleet.templates), 'template')}" if fleet.templates else ""
    found = f"{counted(faults, 'fault')}, {counted(len(audit.findings) - faults, 'warning')}"
    say(console, f"{counted(len(fleet.nodes), 'node')}{pools} checked: {found}.", "bold")


def _first(lines: list[str], prefix: str = "") -> list[str]:
    hidden = len(lines) - _MOST_SHOWN
    return [*lines[:_MOST_SHOWN], prefix + _more(hidden)] if hidden > 0 else lines


def _more(count: int) -> str:
    return f"and {count:,} more (-o json)"
