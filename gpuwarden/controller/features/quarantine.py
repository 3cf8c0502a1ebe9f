"""Closes a node whose GPUs have failed, and reopens it. No I/O."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta

from gpuconfig.settings.controller import QuarantineSettings
from gpulabels.agent import HEALTHY_CONDITION, HEARTBEAT_SECONDS
from gpulabels.controller import HARD, QUARANTINE_TAINT, SOFT, STARTUP_TAINT
from gpuwarden.controller.feature import Allowance, Feature, Gauge, Situation
from gpuwarden.controller.observed import ObservedNode
from gpuwarden.controller.steps import Act, ActKind, Note, Now, Step, Wait
from gpuwarden.fleet import quarantine as closures
from gpuwarden.fleet.quarantine import CORDON, effects_of, merged
from gpuwarden.fleet.tolerations import intolerant, why_not_hard
from gpuwarden.objects.controller_record import Closure, record_on
from gpuwarden.objects.node import Node
from gpuwarden.objects.taints import Taint
from kubeio.logs import shorten
from kubeio.objects import Json

CLOSE, RESTORE, RETAINT, REOPEN, FORGET = _ACTS = (
    ActKind("close", "NodeClosed", "WouldCloseNode", 0, is_warning=True),
    ActKind("restore", "ClosureRestored", "WouldRestoreClosure", 1, is_warning=True),
    ActKind("retaint", "TaintChanged", "WouldChangeTaint", 2),
    ActKind("reopen", "NodeReopened", "WouldReopenNode", 6),
    ActKind("forget", "ClosureForgotten", "WouldForgetClosure", 7),
)
CAP, RELEASE = _WAITS = Wait("cap", "QuarantineCapReached"), Wait("release", "NodeAwaitsRelease")

_REPEAT_WITHIN = timedelta(weeks=1)
# An agent that died just after it said "healthy" must not reopen its node.
_FRESH_WORD = timedelta(seconds=1.5 * HEARTBEAT_SECONDS)
_CORDON_COSTS = "A cordon uses up one of a driver upgrade's maxUnavailable, and the node skips that queue"


def _concerns(node: Node) -> bool:
    return node.has_failed or bool(effects_of(node, QUARANTINE_TAINT)) or record_on(node).closed is not None


def _most_closed(situation: Situation) -> int:
    limit = situation.settings.quarantine.max_nodes
    return (
        limit if isinstance(limit, int) else max(1, situation.gpu_nodes * int(limit.removesuffix("%")) // 100)
    )


def _places(situation: Situation) -> Allowance:
    closed = {seen.node.name for seen in situation.observed if closures.is_closed(seen.node)}
    closed.update(each.node.name for each in situation.may_yet_land if each.kind is CLOSE)
    return Allowance(_most_closed(situation) - len(closed), closed)


def _gauges(situation: Situation) -> Iterator[Gauge]:
    closed = Counter(closures.closed_by(seen.node) for seen in situation.observed)
    yield Gauge("controller_closed_nodes", "Nodes that it has closed", closed, {"by": (HARD, SOFT, CORDON)})
    yield Gauge("controller_max_nodes", "How many nodes it may close", _most_closed(situation))
    daemon_sets, taints = (
        situation.fleet.cluster.daemon_sets or (),
        {"quarantine": QUARANTINE_TAINT, "startup": STARTUP_TAINT},
    )
    blocked = {name: len(intolerant(daemon_sets, Taint(key, "", HARD))) for name, key in taints.items()}
    yield Gauge(
        "controller_intolerant_daemonsets", "Of the operator's, for our taints", blocked, {"taint": taints}
    )


def _steps(seen: ObservedNode, situation: Situation) -> Iterator[Step | None]:
    why_soft = why_not_hard(situation.fleet.cluster, seen.node, QUARANTINE_TAINT)
    if (act := _act(seen, situation.settings.quarantine, why_soft, situation.now)) and act.kind is CLOSE:
        message = (
            f"The node has failed and stays open, as maxNodes allows only {_most_closed(situation)} to be "
            f"closed. Many failures at once often have one cause, such as a bad driver. Here {act.why}"
        )
        act = replace(act, if_over_budget=Note(CAP, seen.node, message))
    yield from (act, _awaited_release(seen))


def _act(seen: ObservedNode, settings: QuarantineSettings, why_soft: str, now: Now) -> Act | None:
    """`why_soft` says why a taint may not be `NoSchedule`."""
    node, closure = seen.node, record_on(seen.node).closed
    if closures.has_our_cordon(node):
        return None
    if closures.is_closed(node):
        return _keep_taint(seen, settings, why_soft, now)
    if seen.has_failed_for(settings.after_seconds, now):
        return _close(node, settings, why_soft, now)
    if closure and seen.status == "True":
        why = "its GPUs are healthy, and someone else has lifted the controller's cordon or laid their own"
        return Act(FORGET, node, closures.reopening_patch(node, now.wall), "drop the closure", why)
    return None


def _awaited_release(seen: ObservedNode) -> Note | None:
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
    return Note(RELEASE, node, message)


def _close(node: Node, settings: QuarantineSettings, why_soft: str, now: Now) -> Act | None:
    if settings.method == CORDON and node.is_cordoned:
        return None  # Someone else's, which we could never tell from ours again.
    ledger, health = record_on(node), node.conditions[HEALTHY_CONDITION]
    why = f"{HEALTHY_CONDITION} was False ({health.reason or 'no reason'}): {shorten(health.message, 300)}"
    is_repeat = ledger.reopened_at is not None and now.wall - ledger.reopened_at < _REPEAT_WITHIN
    record = ledger.patch(closed=Closure(now.wall, settings.method, why, is_repeat))
    if settings.method == CORDON:
        patch = merged(record, {"spec": {"unschedulable": True}})
        return Act(CLOSE, node, patch, "cordon the node", f"{why}. {_CORDON_COSTS}")
    if is_repeat:
        why += f". It was reopened less than a week ago, so it stays closed until: {_release(node)}"
    what = f"close the node with a {_effect(why_soft)} taint"
    return Act(CLOSE, node, merged(record, _tainted(node, why_soft)), what, why + _softly(why_soft))


def _keep_taint(seen: ObservedNode, settings: QuarantineSettings, why_soft: str, now: Now) -> Act | None:
    node, ledger, effects = seen.node, record_on(seen.node), effects_of(seen.node, QUARANTINE_TAINT)
    if not _is_repeat(node) and _has_recovered(seen, settings, now):
        why = f"{HEALTHY_CONDITION} has been True for {seen.health.age(now):.0f} s"
        return Act(REOPEN, node, closures.reopening_patch(node, now.wall), "reopen the node", why)
    if effects != [_effect(why_soft)]:
        closure = ledger.closed or Closure(now.wall, "taint", "the node had the controller's taint")
        patch = merged(ledger.patch(closed=closure), _tainted(node, why_soft))
        if not effects:
            why = f"someone removed it. To reopen the node, run: {_release(node)}"
            return Act(RESTORE, node, patch, "put the taint back", why)
        why = why_soft or "every DaemonSet of the operator tolerates it"
        return Act(RETAINT, node, patch, f"make the taint {_effect(why_soft)}", why)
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


FEATURE = Feature("quarantine", _ACTS, _WAITS, _concerns, _steps, {CLOSE: _places}, _gauges)
