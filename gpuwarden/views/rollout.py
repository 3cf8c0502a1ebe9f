"""A rollout's plan and its progress, as JSON or on a screen."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from rich.console import Console, Group
from rich.text import Text

from gpuwarden.fleet.clock import in_utc
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.objects.rollout_record import RolloutStage, as_arguments, rollout_on
from gpuwarden.rollout.offers import Demand, stranded
from gpuwarden.rollout.progress import RolloutProgress, detail_of, rollouts_among
from gpuwarden.rollout.proposal import Proposal
from gpuwarden.views.terminal import counted, plain, say, section, table
from gpuwarden.views.times import in_json
from gpuwarden.views.upgrade import time_left_in_words, upgrade_lines
from kubeio.logs import named
from kubeio.objects import Json

_FORMAT_VERSION = 1
_MOST_NAMED = 8
_MOST_ROWS = 12
_BAR_WIDTH = 40
# In the order of the bar. Each has a mark of its own, so that it reads without colour.
_MARKS = {
    RolloutStage.DONE: ("#", "green"),
    RolloutStage.FAILED: ("F", "bold red"),
    RolloutStage.CHANGING: (">", "cyan"),
    RolloutStage.CLOSED: ("=", "blue"),
    RolloutStage.QUEUED: (".", "bright_black"),
}

Jobs = Mapping[str, Sequence[str]]
"""By node."""


def print_proposal(
    console: Console, proposal: Proposal, jobs: Jobs, demands: Sequence[Demand], notes: Sequence[str]
) -> None:
    by_target: dict[str, list[str]] = {}
    for name, target in sorted(proposal.targets.items()):
        by_target.setdefault(as_arguments(target), []).append(name)
    for arguments, names in by_target.items():
        say(console, f"Set {arguments} on {len(names):,} of {counted(len(proposal.views), 'node')}.", "bold")
    section(console, "Nodes", [*_nodes(proposal, jobs), *notes])
    if proposal.targets and not proposal.is_refused:
        _print_resources(console, proposal, demands)
    for heading, is_refusal in (("Warnings", False), ("Refused", True)):
        objections = (each for each in proposal.objections.items() if each[0].is_refusal is is_refusal)
        section(console, heading, (f"{named(sorted(names), 3)}: {each}" for each, names in objections))
    say(console)


def _nodes(proposal: Proposal, jobs: Jobs) -> Iterator[str]:
    names = sorted(proposal.targets)
    if idle := [name for name in names if not jobs.get(name)]:
        yield f"{len(idle):,} idle, which go first: {named(idle, _MOST_NAMED)}"
    if busy := [f"{name} ({named(jobs[name], 2)})" for name in names if jobs.get(name)]:
        yield f"{len(busy):,} busy, whose jobs are waited for: {named(busy, _MOST_NAMED)}"
    by_reason: dict[str, list[str]] = {}
    for name, why in sorted(proposal.left_alone.items()):
        by_reason.setdefault(f"left alone, as {why}", []).append(name)
    for name, why in sorted(proposal.obstacles().items()):
        by_reason.setdefault(f"not taken while {why}", []).append(name)
    yield from (f"{named(each, _MOST_NAMED)}: {reason}" for reason, each in by_reason.items())


def _print_resources(console: Console, proposal: Proposal, demands: Sequence[Demand]) -> None:
    now, after, unknown = proposal.offers()
    rows = table("Resource", "Now", "After")
    for name in sorted({*now, *after}):
        rows.add_row(plain(name), f"{now.get(name, 0):,}", f"{after.get(name, 0):,}{' + ?' * bool(unknown)}")
    say(console)
    console.print(rows)
    if unknown:
        say(console, f"What {named(sorted(unknown), 3)} will offer is not known.")
    gone = [] if unknown else [name for name in now if name not in after]
    lost = stranded(demands, gone, [view.node for view in proposal.views])
    section(
        console,
        "These ask for a resource that the pool will no longer offer",
        (f"{resource}: {named(workloads, _MOST_NAMED)}" for resource, workloads in lost.items()),
    )


def rollouts_of(views: Sequence[NodeView], now: datetime, jobs: Jobs, waits: Mapping[str, str]) -> list[Json]:
    """`waits` are a driver's, which knows more than the nodes show."""
    return [_rollout(each, now, jobs, waits) for each in rollouts_among(views)]


def _rollout(rollout: RolloutProgress, now: datetime, jobs: Jobs, waits: Mapping[str, str]) -> Json:
    left = rollout.time_left(now)
    state = "failed" if rollout.has_failed else "unattended" if rollout.is_undriven(now) else "running"
    return {
        "pool": rollout.pool,
        "target": rollout.goal,
        "state": state if rollout.left else "done",
        "driver": "controller" if rollout.by_controller else "command",
        "lastWritten": in_utc(rollout.last_written),
        "lastWrittenAt": in_json(rollout.last_written),
        "undo": rollout.members[0][1].is_undo,
        "stages": rollout.counts,
        "secondsLeft": left and round(left.total_seconds()),
        "nodes": [
            {
                "name": view.name,
                "stage": record.stage,
                "labels": record.target,
                "jobs": jobs.get(view.name),
                "detail": waits.get(view.name) or detail_of(view, record, jobs.get(view.name, ())) or None,
            }
            for view, record in rollout.members
        ],
    }


def rollout_status_of(views: Sequence[NodeView], now: datetime, jobs: Jobs, upgrade: Json | None) -> Json:
    rollouts = rollouts_of(views, now, jobs, {})
    return {"version": _FORMAT_VERSION, "rollouts": rollouts, "driverUpgrade": upgrade}


def closed_nodes(views: Sequence[NodeView]) -> list[str]:
    """Those that wait for their jobs."""
    records = ((view.name, rollout_on(view.node)) for view in views)
    return [name for name, record in records if record and record.stage is RolloutStage.CLOSED]


def print_rollouts(console: Console, status: Json) -> None:
    console.print(screen_of(status["rollouts"], status["driverUpgrade"]))


def screen_of(rollouts: Sequence[Json], upgrade: Json | None = None) -> Group:
    lines = [line for each in rollouts for line in _rollout_lines(each)]
    if upgrade:
        lines += [
            plain("Driver upgrade", style="bold"),
            *(plain(f"  {each}") for each in upgrade_lines(upgrade)),
        ]
    return Group(*lines or [plain("No rollout, and no driver upgrade under way.")])


def rollout_in_brief(rollout: Json) -> str:
    stages = rollout["stages"]
    counts = ", ".join(f"{stages[stage]:,} {stage}" for stage in _MARKS if stages[stage])
    unattended = f" Nobody has driven it since {rollout['lastWritten']}." * (rollout["state"] == "unattended")
    return f"{counts}.{unattended}{time_left_in_words(rollout['secondsLeft'])}"


def _rollout_lines(rollout: Json) -> Iterator[Text]:
    by = ", by the controller" * (rollout["driver"] == "controller")
    yield plain(f"{rollout['pool']}: {rollout['target']} ({rollout['state']}{by})", style="bold")
    stages, total = rollout["stages"], len(rollout["nodes"])
    widths = {
        each: stages[each] and max(1, stages[each] * min(total, _BAR_WIDTH) // total) for each in _MARKS
    }
    bar = ((mark * widths[stage], style) for stage, (mark, style) in _MARKS.items())
    yield Text.assemble("  ", *bar, "  ", plain(rollout_in_brief(rollout)))
    groups: dict[tuple[RolloutStage, str], list[str]] = {}
    for node in sorted(rollout["nodes"], key=lambda node: list(_MARKS).index(node["stage"])):
        if node["detail"] or node["stage"] is RolloutStage.CLOSED:
            groups.setdefault((node["stage"], node["detail"] or "it is empty"), []).append(node["name"])
    for (stage, detail), names in list(groups.items())[:_MOST_ROWS]:
        yield Text.assemble("  ", (f"{stage:<9}", _MARKS[stage][1]), plain(f"{named(names, 3)}: {detail}"))
    if hidden := sum(map(len, list(groups.values())[_MOST_ROWS:])):
        yield plain(f"  and {counted(hidden, 'more node')}")
