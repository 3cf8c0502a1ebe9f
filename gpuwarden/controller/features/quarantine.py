"""Closes a node whose GPUs have failed, and reopens it. No I/O."""

import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta

import msgspec

from gpulabels.agent import HEALTHY_CONDITION
from gpulabels.controller import HARD, QUARANTINE_TAINT, SOFT, STARTUP_TAINT
from gpuwarden.controller.feature import Allowance, Feature, Gauge, Situation
from gpuwarden.controller.observed import ObservedNode
from gpuwarden.controller.steps import Act, ActKind, Note, Now, Step, Wait
from gpuwarden.fleet import quarantine as closures
from gpuwarden.fleet.closing import as_apply
from gpuwarden.fleet.quarantine import CORDON, effects_of, merged
from gpuwarden.fleet.tolerations import intolerant, why_not_hard
from gpuwarden.objects.agent_record import faults_on, in_brief
from gpuwarden.objects.controller_record import Closure, Method, record_on
from gpuwarden.objects.node import Node
from gpuwarden.objects.taints import Taint
from gpuwarden.repair.record import is_kept_for_repair, repair_on
from kubeio.logs import named, shorten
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
_UNTAINT = "remove the taint from the cordoned node"
_CORDON_COSTS = "A cordon uses up one of a driver upgrade's maxUnavailable, and the node skips that queue"


def _concerns(node: Node) -> bool:
    return node.has_failed or bool(closures.closed_by(node)) or record_on(node).closed is not None


def _places(situation: Situation) -> Allowance:
    closed = {
        seen.node.name
        for seen in situation.observed
        if closures.is_closed(seen.node) or is_kept_for_repair(seen.node)
    }
    closed.update(each.act.node.name for each in situation.may_yet_land if each.act.kind is CLOSE)
    return Allowance(situation.most_closed - len(closed), closed)


def _gauges(situation: Situation) -> Iterator[Gauge]:
    closed = Counter(closures.closed_by(seen.node) for seen in situation.observed)
    yield Gauge("controller_closed_nodes", "Nodes that it has closed", closed, {"by": (HARD, SOFT, CORDON)})
    yield Gauge("controller_max_nodes", "How many nodes it may close, as a count", situation.most_closed)
    daemon_sets, taints = (
        situation.fleet.cluster.daemon_sets or (),
        {"quarantine": QUARANTINE_TAINT, "startup": STARTUP_TAINT},
    )
    blocked = {name: len(intolerant(daemon_sets, Taint(key, "", HARD))) for name, key in taints.items()}
    yield Gauge(
        "controller_intolerant_daemonsets",
        "The operator's DaemonSets that do not tolerate a taint of ours",
        blocked,
        {"taint": taints},
    )


def _steps(seen: ObservedNode, situation: Situation) -> Iterator[Step | None]:
    act = _act(seen, situation)
    if act and act.kind is CLOSE and is_kept_for_repair(seen.node) and repair_on(seen.node):
        act = replace(act, kind=RESTORE)  # The cap must not leave a node open that may be rebooted.
    elif act and act.kind is CLOSE:
        message = (
            f"The node has failed and stays open, as maxNodes allows only {situation.most_closed} to be "
            f"closed. Many failures at once often have one cause, such as a bad driver. Here {act.why}"
        )
        act = replace(act, if_over_budget=Note(CAP, seen.node, message))
    yield from (act, _awaited_release(seen))


def _act(seen: ObservedNode, situation: Situation) -> Act | None:
    node, now, settings = seen.node, situation.now, situation.settings.quarantine
    if record_on(node).closed and not node.is_gpu_node and not closures.closed_by(node):
        why = "the node is open and has no sign of a GPU, so the chart's policy would refuse to close it"
        return Act(FORGET, node, closures.reopening_patch(node, now.wall), "drop the closure", why)
    why_soft = why_not_hard(situation.fleet.cluster, node, QUARANTINE_TAINT)
    if closures.has_our_cordon(node):
        if not (why_soft and HARD in effects_of(node, QUARANTINE_TAINT)):
            return None
        return Act(RETAINT, node, closures.taints_patch(node, [QUARANTINE_TAINT]), _UNTAINT, why_soft)
    if closures.is_closed(node):
        return _keep_taint(seen, situation, why_soft)
    is_kept = is_kept_for_repair(node) and repair_on(node) is not None
    if settings.method == CORDON or (settings.method == "auto" and why_soft):
        # An upgrade may lift its cordon at any moment, and a waiting pod would land at once.
        if is_kept or seen.has_failed_for(
            0 if closures.has_upgrades_cordon(node) else settings.after_seconds, now
        ):
            return _cordon(node, why_soft * (settings.method != CORDON), now)
    elif is_kept or seen.has_failed_for(settings.after_seconds, now):
        return _taint(node, why_soft, now)
    if record_on(node).closed and seen.status == "True":
        why = "its GPUs are healthy, and someone else has lifted the controller's cordon or laid their own"
        return Act(FORGET, node, closures.reopening_patch(node, now.wall), "drop the closure", why)
    return None


def _awaited_release(seen: ObservedNode) -> Note | None:
    """Apart from the step, so that a write which keeps failing does not hide it."""
    node = seen.node
    if seen.status != "True" or repair_on(node):
        return None
    if closures.has_our_cordon(node):
        why = "only that lifts the controller's cordon"
    elif closures.is_closed(node) and _is_repeat(node):
        why = "it failed again within a week"
    else:
        return None
    message = f"The GPUs are healthy. The node stays closed until `{_release(node)}`, as {why}."
    return Note(RELEASE, node, message)


def _new_closure(node: Node, method: Method, now: Now) -> Closure:
    if not node.has_failed:
        return Closure(now.wall, method, "its closure was lifted while a repair held it")
    health, reopened_at = node.conditions[HEALTHY_CONDITION], record_on(node).reopened_at
    faults = named([in_brief(fault) for fault in faults_on(node)], 8) or shorten(health.message, 300)
    why = f"{HEALTHY_CONDITION} was False ({health.reason or 'no reason'}): {faults}"
    return Closure(now.wall, method, why, reopened_at is not None and now.wall - reopened_at < _REPEAT_WITHIN)


def _cordon(node: Node, why_no_taint: str, now: Now) -> Act | None:
    closure = _new_closure(node, "cordon", now)
    patch = merged(record_on(node).patch(closed=closure), {"spec": {"unschedulable": True}})
    why = (
        f"{closure.why}. {_CORDON_COSTS}{why_no_taint and f'. A taint would not be safe, as {why_no_taint}'}"
    )
    if not node.is_cordoned:
        return Act(CLOSE, node, patch, "cordon the node", why)
    if not closures.has_programs_cordon(node):
        return None  # An administrator's, which stays theirs.
    return Act(CLOSE, node, as_apply(patch, node), _inherit(node), why, is_apply=True)


def _inherit(node: Node) -> str:
    whose = "driver upgrade" if closures.has_upgrades_cordon(node) else "rollout"
    return f"keep the cordon of the node's {whose}"


def _taint(node: Node, why_soft: str, now: Now) -> Act:
    closure = _new_closure(node, "taint", now)
    patch, why = merged(record_on(node).patch(closed=closure), _tainted(node, why_soft)), closure.why
    if closure.is_repeat:
        why += f". It was reopened less than a week ago, so it stays closed until: {_release(node)}"
    why += why_soft and f". The taint is not {HARD}, as {why_soft}"
    return Act(CLOSE, node, patch, f"close the node with a {_effect(why_soft)} taint", why)


def _keep_taint(seen: ObservedNode, situation: Situation, why_soft: str) -> Act | None:
    node, now, settings = seen.node, situation.now, situation.settings.quarantine
    record, effects = record_on(node), effects_of(node, QUARANTINE_TAINT)
    if (
        not _is_repeat(node)
        and not is_kept_for_repair(node)
        and seen.is_vouched_for(now)
        and seen.health.age(now) >= settings.release_after_seconds
    ):
        why = f"{HEALTHY_CONDITION} has been True for {seen.health.age(now):.0f} s"
        return Act(REOPEN, node, closures.reopening_patch(node, now.wall), "reopen the node", why)
    if effects == [_effect(why_soft)] or (settings.method == "auto" and _stays_soft(node, situation)):
        return None
    closure = record.closed or Closure(now.wall, "taint", "the node had the controller's taint")
    if settings.method == "auto" and why_soft:
        return _cordon_in_its_place(node, closure, why_soft)
    patch = merged(record.patch(closed=closure), _tainted(node, why_soft))
    if not effects:
        why = f"someone removed it. To reopen the node, run: {_release(node)}"
        return Act(RESTORE, node, patch, "put the taint back", why)
    why = why_soft or "every DaemonSet of the operator that runs there tolerates it"
    return Act(RETAINT, node, patch, f"make the taint {_effect(why_soft)}", why)


def _stays_soft(node: Node, situation: Situation) -> bool:
    """`auto` lays no soft taint. One that stands was chosen otherwise, and only tolerations harden it."""
    daemon_sets = situation.fleet.cluster.daemon_sets or ()
    is_tolerated = all(
        Taint(QUARANTINE_TAINT, "", HARD).is_tolerated_by(each.tolerations) for each in daemon_sets
    )
    return effects_of(node, QUARANTINE_TAINT) == [SOFT] and not is_tolerated


def _cordon_in_its_place(node: Node, closure: Closure, why: str) -> Act:
    untainted = closures.taints_patch(node, [QUARANTINE_TAINT])
    record = record_on(node).patch(closed=msgspec.structs.replace(closure, method=CORDON))
    cordoned, costs = merged(record, {"spec": {"unschedulable": True}}), f"{why}. {_CORDON_COSTS}"
    if closures.has_programs_cordon(node):  # The taint goes in the next write, so the node is never open.
        return Act(RETAINT, node, as_apply(cordoned, node), _inherit(node), costs, is_apply=True)
    if node.is_cordoned:  # An administrator's. If it is lifted while the node is failed, ours follows.
        return Act(RETAINT, node, merged(record_on(node).patch(closed=None), untainted), _UNTAINT, why)
    return Act(RETAINT, node, merged(cordoned, untainted), "replace the taint with a cordon", costs)


def _is_repeat(node: Node) -> bool:
    closure = record_on(node).closed
    return closure is not None and closure.is_repeat


def _effect(why_soft: str) -> str:
    return SOFT if why_soft else HARD


def _tainted(node: Node, why_soft: str) -> Json:
    taint = {"key": QUARANTINE_TAINT, "effect": _effect(why_soft)}
    return closures.taints_patch(node, [QUARANTINE_TAINT], taint)


def _release(node: Node) -> str:
    return f"gpuwarden release {shlex.quote(node.name)}"


FEATURE = Feature("quarantine", _ACTS, _WAITS, _concerns, _steps, {CLOSE: _places}, _gauges)
