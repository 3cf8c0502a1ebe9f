"""Closes a node whose GPUs have failed, and reopens it. No I/O."""

import shlex
from datetime import timedelta

from gpuconfig.settings.controller import QuarantineSettings
from gpulabels.agent import HEALTHY_CONDITION, HEARTBEAT_SECONDS
from gpulabels.controller import HARD, QUARANTINE_TAINT, SOFT
from gpuwarden.controller.observed import ObservedNode
from gpuwarden.controller.steps import Act, ActKind, Note, Now, Wait
from gpuwarden.fleet import quarantine as closures
from gpuwarden.fleet.quarantine import CORDON, effects_of, merged
from gpuwarden.objects.controller_record import Closure, record_on
from gpuwarden.objects.node import Node
from kubeio.logs import shorten
from kubeio.objects import Json

_REPEAT_WITHIN = timedelta(weeks=1)
# An agent that died just after it said "healthy" must not reopen its node.
_FRESH_WORD = timedelta(seconds=1.5 * HEARTBEAT_SECONDS)
_CORDON_COSTS = "A cordon uses up one of a driver upgrade's maxUnavailable, and the node skips that queue"


def most_closed(settings: QuarantineSettings, gpu_nodes: int) -> int:
    limit = settings.max_nodes
    return limit if isinstance(limit, int) else max(1, gpu_nodes * int(limit.removesuffix("%")) // 100)


def has_failed(seen: ObservedNode, settings: QuarantineSettings, now: Now) -> bool:
    return seen.status == "False" and seen.health.age(now) >= settings.after_seconds


def quarantine_step(seen: ObservedNode, settings: QuarantineSettings, why_soft: str, now: Now) -> Act | None:
    """`why_soft` says why a taint may not be `NoSchedule`. The cap is the caller's to keep."""
    node, closure = seen.node, record_on(seen.node).closed
    if closures.has_our_cordon(node):
        return None
    if closures.is_closed(node):
        return _keep_taint(seen, settings, why_soft, now)
    if has_failed(seen, settings, now):
        return _close(node, settings, why_soft, now)
    if closure and seen.status == "True":
        why = "its GPUs are healthy, and someone else has lifted the controller's cordon or laid their own"
        return Act(ActKind.FORGET, node, closures.reopening_patch(node, now.wall), "drop the closure", why)
    return None


def awaited_release(seen: ObservedNode) -> Note | None:
    """Apart from the step, so that a write which keeps failing does not hide it."""
    node = seen.node
    if seen.status != "True":
        return None
    if closures.has_our_cordon(node):
        why = "only that lifts the controller's cordon"
    elif closures.is_closed(node) and _is_repeat(node):
        why = "it failed again within a week"
    else:
        return None
    message = f"The GPUs are healthy. The node stays closed until `{_release(node)}`, as {why}."
    return Note(Wait.RELEASE, node, message)


def _close(node: Node, settings: QuarantineSettings, why_soft: str, now: Now) -> Act | None:
    if settings.method == CORDON and node.is_cordoned:
        return None  # Someone else's, which we could never tell from ours again.
    ledger, health = record_on(node), node.conditions[HEALTHY_CONDITION]
    why = f"{HEALTHY_CONDITION} was False ({health.reason or 'no reason'}): {shorten(health.message, 300)}"
    is_repeat = ledger.reopened_at is not None and now.wall - ledger.reopened_at < _REPEAT_WITHIN
    record = ledger.patch(closed=Closure(now.wall, settings.method, why, is_repeat))
    if settings.method == CORDON:
        patch = merged(record, {"spec": {"unschedulable": True}})
        return Act(ActKind.CLOSE, node, patch, "cordon the node", f"{why}. {_CORDON_COSTS}")
    if is_repeat:
        why += f". It was reopened less than a week ago, so it stays closed until: {_release(node)}"
    what = f"close the node with a {_effect(why_soft)} taint"
    return Act(ActKind.CLOSE, node, merged(record, _tainted(node, why_soft)), what, why + _softly(why_soft))


def _keep_taint(seen: ObservedNode, settings: QuarantineSettings, why_soft: str, now: Now) -> Act | None:
    node, ledger, effects = seen.node, record_on(seen.node), effects_of(seen.node, QUARANTINE_TAINT)
    if not _is_repeat(node) and _has_recovered(seen, settings, now):
        why = f"{HEALTHY_CONDITION} has been True for {seen.health.age(now):.0f} s"
        return Act(ActKind.REOPEN, node, closures.reopening_patch(node, now.wall), "reopen the node", why)
    if effects != [_effect(why_soft)]:
        closure = ledger.closed or Closure(now.wall, "taint", "the node had the controller's taint")
        patch = merged(ledger.patch(closed=closure), _tainted(node, why_soft))
        if not effects:
            why = f"someone removed it. To reopen the node, run: {_release(node)}"
            return Act(ActKind.RESTORE, node, patch, "put the taint back", why)
        why = why_soft or "every DaemonSet of the operator tolerates it"
        return Act(ActKind.RETAINT, node, patch, f"make the taint {_effect(why_soft)}", why)
    return None


def _is_repeat(node: Node) -> bool:
    closure = record_on(node).closed
    return closure is not None and closure.is_repeat


def _has_recovered(seen: ObservedNode, settings: QuarantineSettings, now: Now) -> bool:
    if seen.status != "True" or seen.health.age(now) < settings.release_after_seconds:
        return False
    heartbeat = seen.node.conditions[HEALTHY_CONDITION].heartbeat
    return heartbeat is None or now.wall - heartbeat < _FRESH_WORD


def _effect(why_soft: str) -> str:
    return SOFT if why_soft else HARD


def _softly(why_soft: str) -> str:
    return why_soft and f". The taint is not {HARD}, as {why_soft}"


def _tainted(node: Node, why_soft: str) -> Json:
    taint = {"key": QUARANTINE_TAINT, "effect": _effect(why_soft)}
    return closures.taints_patch(node, [QUARANTINE_TAINT], taint)


def _release(node: Node) -> str:
    return f"gpuwarden release {shlex.quote(node.name)}"
