"""The two conditions, and the one patch that brings a Node up to date. No I/O."""

import shlex
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import UTC, datetime

from gpulabels import agent
from gpulabels.keys import Labels
from gpulabels.managers import Pause
from kubeio.logs import printable, shorten
from kubeio.objects import Json
from nodeagent.gpus.signals import FABRIC_STALLED, GpuVerdict
from nodeagent.gpus.verdicts import Health

_STATUSES = {GpuVerdict.HEALTHY: "True", GpuVerdict.NOT_READY: "Unknown", GpuVerdict.FAILED: "False"}
_LONGEST_MESSAGE = 1024


@dataclass(frozen=True)
class WantedCondition:
    type: str
    status: str
    reason: str
    message: str
    is_bad_news: bool


@dataclass(frozen=True)
class Update:
    patch: Json
    transitions: Sequence[WantedCondition]
    # The same without the records, for a policy that does not know them.
    fallback: "Update | None" = None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def find_condition(node: Json, kind: str) -> Json:
    conditions = node.get("status", {}).get("conditions") or ()
    return next((condition for condition in conditions if condition.get("type") == kind), {})


def healthy_condition(health: Health, disk_problem: str = "") -> WantedCondition:
    is_waiting = health.verdict is GpuVerdict.NOT_READY and health.reason not in (
        FABRIC_STALLED,
        "NotAnswering",
    )
    bad = not is_waiting and health.reason != "Healthy"
    note = f". Disk: {shorten(printable(disk_problem), 200)}" if disk_problem else ""
    message = printable(health.message)[: _LONGEST_MESSAGE - len(note)] + note
    return WantedCondition(agent.HEALTHY_CONDITION, _STATUSES[health.verdict], health.reason, message, bad)


def stuck_condition(node_name: str, stuck: Mapping[Pause, float]) -> WantedCondition:
    if not stuck:
        return WantedCondition(
            agent.STUCK_CONDITION, "False", "NotStuck", "no pause has lasted too long", False
        )
    pauses = "; ".join(
        f"the {pause.owner} has kept operands {pause} since {timestamp(start)}"
        for pause, start in stuck.items()
    )
    caution = " A driver upgrade may rightly wait hours for jobs to end." if Pause.DRIVER in stuck else ""
    message = (
        f"{pauses}.{caution} If it is no longer at work, run: gpuwarden unpause {shlex.quote(node_name)}"
    )
    return WantedCondition(agent.STUCK_CONDITION, "True", "PauseNotLifted", message, True)


def plan_update(
    node: Json,
    conditions: Sequence[WantedCondition],
    labels: Labels,
    annotations: Mapping[str, str | None],
    now: float,
    heartbeat: float,
    edited: Set[str] = frozenset(),
) -> Update | None:
    """A strategic merge patch for the status subresource, or None if the node is up to date.

    An annotation that is None is removed. The patch is locked to the version that was judged, so it cannot
    land in a change that we have yet to hear of.
    """
    old_labels, old_annotations = (node["metadata"].get(part) or {} for part in ("labels", "annotations"))
    owned = agent.owned_keys(old_annotations) - edited
    removed = dict.fromkeys(owned - labels.keys())
    annotations = {**annotations, agent.OWNED_LABELS_ANNOTATION: ",".join(sorted(labels)) or None}
    metadata = {
        part: changes
        for part, old, new in (
            ("labels", old_labels, {**removed, **labels}),
            ("annotations", old_annotations, annotations),
        )
        if (changes := {key: value for key, value in new.items() if old.get(key) != value})
    }

    pairs = [(condition, find_condition(node, condition.type)) for condition in conditions]
    if not metadata and all(_is_current(new, old, now, heartbeat) for new, old in pairs):
        return None
    patch = {
        "metadata": {**metadata, "resourceVersion": node["metadata"]["resourceVersion"]},
        "status": {"conditions": [_stamped(new, old, now) for new, old in pairs]},
    }
    return Update(patch, [new for new, old in pairs if _is_transition(new, old)])


def _is_current(new: WantedCondition, old: Json, now: float, heartbeat: float) -> bool:
    if (old.get("status"), old.get("reason"), old.get("message")) != (new.status, new.reason, new.message):
        return False
    beat = old.get("lastHeartbeatTime")
    return bool(beat) and abs(now - datetime.fromisoformat(str(beat)).timestamp()) < heartbeat


def _is_transition(new: WantedCondition, old: Json) -> bool:
    if not old:
        return new.type == agent.HEALTHY_CONDITION or new.is_bad_news
    if (old.get("status"), old.get("reason")) != (new.status, new.reason):
        return True
    return new.is_bad_news and old.get("message") != new.message


def _stamped(new: WantedCondition, old: Json, now: float) -> Json:
    unchanged_since = old.get("lastTransitionTime") if old.get("status") == new.status else None
    return {
        "type": new.type,
        "status": new.status,
        "reason": new.reason,
        "message": new.message,
        "lastHeartbeatTime": timestamp(now),
        "lastTransitionTime": unchanged_since or timestamp(now),
    }
