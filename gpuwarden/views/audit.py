"""An audit's findings, grouped by rule, as JSON or as a table."""

from collections.abc import Sequence

from rich.console import Console, Group

from gpuwarden.audit.finding import Problem
from gpuwarden.audit.run import count_faults
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.views.terminal import Command, badge, counted, plain, say, section, table
from kubeio.objects import Json

_FORMAT_VERSION = 1
_MOST_SHOWN = 10
# Below this, a cloud's node names leave no room for the finding beside them.
_LEAST_WIDTH_OF_FOUR_COLUMNS = 130


def _by_rule(problems: Sequence[Problem]) -> dict[str, list[Problem]]:
    groups: dict[str, list[Problem]] = {}
    for problem in problems:
        groups.setdefault(problem.rule, []).append(problem)
    return groups


def item_of(problem: Problem) -> Json:
    return {name: getattr(problem, name) for name in ("kind", "name", "severity", "message", "command")}


def as_json(survey: Fleet, problems: Sequence[Problem]) -> Json:
    faults = count_faults(problems)
    return {
        "version": _FORMAT_VERSION,
        "operatorNamespace": survey.operator.namespace,
        "checked": {"nodes": len(survey.nodes), "nodePools": survey.pools},
        "faults": faults,
        "warnings": len(problems) - faults,
        "findings": [
            {
                "rule": rule,
                "severity": group[0].severity,
                "nodes": sorted({each.name for each in group if each.kind == "Node"}),
                "items": [item_of(each) for each in group],
            }
            for rule, group in _by_rule(problems).items()
        ],
        "notChecked": list(survey.unchecked),
    }


def print_report(console: Console, survey: Fleet, problems: Sequence[Problem]) -> None:
    narrow = console.width < _LEAST_WIDTH_OF_FOUR_COLUMNS
    findings = table("Rule", "Finding") if narrow else table("Rule", "Severity", "Where", "Finding")
    findings.columns[0].no_wrap = True
    commands: list[str] = []
    for rule, group in _by_rule(problems).items():
        rows: dict[str, list[Problem]] = {}
        for problem in group:
            rows.setdefault(problem.message, []).append(problem)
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
    if problems:
        console.print(findings)
    section(console, "Cures", map(Command, commands))
    section(console, "Not checked", survey.unchecked)
    if problems or survey.unchecked:
        say(console)
    faults = count_faults(problems)
    pools = f" and {counted(survey.pools, 'template')}" if survey.pools else ""
    found = f"{counted(faults, 'fault')}, {counted(len(problems) - faults, 'warning')}"
    say(console, f"{counted(len(survey.nodes), 'node')}{pools} checked: {found}.", "bold")


def _first(lines: list[str], prefix: str = "") -> list[str]:
    hidden = len(lines) - _MOST_SHOWN
    return [*lines[:_MOST_SHOWN], prefix + _more(hidden)] if hidden > 0 else lines


def _more(count: int) -> str:
    return f"and {count:,} more (-o json)"
