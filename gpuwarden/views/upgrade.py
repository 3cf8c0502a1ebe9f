"""The operator's driver upgrade: how far it has come, and what blocks each slot."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from gpulabels.keys import UPGRADE_STATE
from gpulabels.upgrade import SKIP_LABEL, UPGRADE_DONE, UPGRADE_FAILED, UPGRADE_REQUIRED
from gpuwarden.audit.finding import AuditFinding
from gpuwarden.audit.upgrades import upgrade_counts, upgrades
from gpuwarden.fleet.clock import PATIENCE
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.rollout.progress import time_for
from kubeio.objects import Json

_MOST_BLOCKED = 10


def upgrade_progress(fleet: Fleet) -> Json | None:
    """None unless a node is queued for an upgrade, is in one, or has failed one."""
    counts = upgrade_counts(fleet.nodes)
    skipped = sum(
        (node.labels.get(UPGRADE_STATE), node.labels.get(SKIP_LABEL)) == (UPGRADE_REQUIRED, "true")
        for node in fleet.nodes
    )
    queued, under_way = (
        counts.get(UPGRADE_REQUIRED, 0) - skipped,
        sum(node.is_upgrading for node in fleet.nodes),
    )
    failed = [node.name for node in fleet.nodes if node.labels.get(UPGRADE_STATE) == UPGRADE_FAILED]
    if not (queued or under_way or failed):
        return None
    stalls = [each for each in upgrades(fleet) if isinstance(each, AuditFinding)]
    blocked = [
        {"name": each.name, "cause": each.cause or each.message, "facts": each.facts or {}} for each in stalls
    ]
    blocked += [
        {"name": name, "cause": "its driver upgrade has failed", "facts": {"upgradeState": UPGRADE_FAILED}}
        for name in failed
    ]
    is_moving = under_way > len(stalls) or not (under_way or stalls)
    left = time_for(queued + under_way, _ends(fleet), fleet.cluster.clock.now) if is_moving else None
    return {
        "done": counts.get(UPGRADE_DONE, 0),
        "underWay": under_way,
        "queued": queued,
        "skipped": skipped,
        "failed": len(failed),
        "blocked": blocked,
        "secondsLeft": left and round(left.total_seconds()),
    }


def _ends(fleet: Fleet) -> Iterator[datetime]:
    """A node's upgrade ends soon after its new driver is ready. One that has just joined had no upgrade."""
    for view in fleet.views:
        if view.labels.get(UPGRADE_STATE) == UPGRADE_DONE:
            for pod in view.pods:
                joined = view.node.created
                is_replacement = pod.created and joined and pod.created - joined > PATIENCE
                if pod.operand == "driver" and pod.ready_since and is_replacement:
                    yield pod.ready_since


def upgrade_lines(progress: Json) -> Iterator[str]:
    words = {
        "done": "done",
        "underWay": "under way",
        "queued": "queued",
        "skipped": "skipped",
        "failed": "failed",
    }
    counts = ", ".join(
        f"{progress[key]:,} {word}" for key, word in words.items() if progress[key] or key == "done"
    )
    yield f"{counts}.{time_left_in_words(progress['secondsLeft'])}"
    yield from blocked_slots(progress)


def blocked_slots(progress: Json) -> Iterator[str]:
    yield from (f"{each['name']}: {each['cause']}" for each in progress["blocked"][:_MOST_BLOCKED])
    if hidden := len(progress["blocked"][_MOST_BLOCKED:]):
        yield f"and {hidden:,} more (-o json)"


def time_left_in_words(seconds: int | None) -> str:
    if not seconds:
        return ""
    minutes = max(1, round(timedelta(seconds=seconds) / timedelta(minutes=1)))
    return f" About {f'{minutes} min' if minutes < 120 else f'{round(minutes / 60):,} h'} left at this pace."
