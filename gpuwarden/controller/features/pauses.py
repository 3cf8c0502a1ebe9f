"""Lifts a pause that is proven abandoned, and reports the others with their cure. No I/O."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta

from gpuconfig.settings.controller import Mode
from gpulabels.deploy import UNPAUSE_MANAGER, DeployValue
from gpulabels.keys import DEPLOY_PREFIX, VGPU_CONFIG_STATE
from gpulabels.managers import FAILED, Pause
from gpuwarden.controller.feature import Allowance, Feature, Gauge, Situation
from gpuwarden.controller.observed import ObservedNode, grounds
from gpuwarden.controller.steps import Act, ActKind, Note, Now, Step, Wait
from gpuwarden.fleet.cures import Cures
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.fleet.lift_proofs import Scene
from gpuwarden.fleet.pauses import Hold
from gpuwarden.fleet.quarantine import has_our_cordon, merged
from gpuwarden.objects.controller_record import Lift, record_on
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import OperandPod

LIFT = ActKind("lift", "PauseLifted", "WouldLiftPause", 3, waits_for_fragile_change=False)
NOT_LIFTED = Wait("pause", "PauseNotLifted")

_AGES = {"under-5m": 300, "5m-30m": 1800, "30m-2h": 7200, "over-2h": math.inf}
_MOST_A_MINUTE = 10
_MOST_A_DAY = 3
_DAY = timedelta(days=1)
# Past the MIG manager's five waits of five minutes.
_LONGER_THAN_A_CHANGE = 1800


def _lifts_left(situation: Situation) -> Allowance:
    if situation.fleet.cluster.config.mode_of("pauses") is not Mode.ENFORCE:
        return Allowance(math.inf)  # A report lifts nothing, so the first ten would hide the others for good.
    # Stored times are cut to the second. One far ahead is a wrong clock's, and must not stop all lifts.
    stored = (lift for node in situation.with_record for lift in record_on(node).lifts)
    used = sum(abs(situation.now.wall - lift.at) < timedelta(seconds=61) for lift in stored)
    return Allowance(
        _MOST_A_MINUTE - used - sum(each.act.kind is LIFT and not each.is_answered for each in situation.sent)
    )


def _gauges(situation: Situation) -> Iterator[Gauge]:
    ages = Counter(
        (
            pause.name.lower(),
            next(name for name, end in _AGES.items() if situation.now.steady - each.since < end),
        )
        for seen in situation.observed
        for pause, each in seen.pauses.items()
    )
    labels = {"manager": [pause.name.lower() for pause in Pause], "age": list(_AGES)}
    yield Gauge("controller_pauses", "Pauses, by how long this leader has seen them", ages, labels)


def _steps(seen: ObservedNode, situation: Situation) -> Iterator[Step]:
    node, now, after = seen.node, situation.now, situation.settings.pauses.after_seconds
    view = situation.fleet.of(node)
    for hold in view.holds:
        pause, age = seen.pauses[hold.pause], now.steady - seen.pauses[hold.pause].since
        if pause.proof.keys and pause.unchanged.age(now) >= after:
            yield _lift(seen, hold, view, now)
        elif age >= max(after, _LONGER_THAN_A_CHANGE) or (
            hold.is_abandoned and age >= after and not pause.proof.keys
        ):
            doubt = "its proof keeps changing" if pause.proof.keys else pause.proof.words
            yield _report(node, hold, f"{doubt}. {_cure(node, hold, view.cures)}")


def _lift(seen: ObservedNode, hold: Hold, view: NodeView, now: Now) -> Step:
    node, pause, stored = seen.node, seen.pauses[hold.pause], record_on(seen.node)
    today = tuple(each for each in stored.lifts if now.wall - each.at < _DAY)
    if sum(each.pause == hold.pause for each in today) >= _MOST_A_DAY:
        why = f"it was lifted {_MOST_A_DAY} times in the last day. Read the log of the {hold.pause.owner}"
        return _report(node, hold, f"{why}, and then run: {view.cures.gpuwarden('unpause', node.name)}")
    keys = pause.proof.keys
    labels = {key: str(DeployValue.parse(node.labels[key]).without_pause(hold.pause)) for key in keys}
    record = stored.patch(lifts=(*today, Lift(now.wall, hold.pause.value)))
    what = f"lift {hold.pause} from {', '.join(key.removeprefix(DEPLOY_PREFIX) for key in keys)}"
    left = _what_is_left(node, hold.pause, view.cures)
    why = f"for {pause.unchanged.age(now):.0f} s {pause.proof.words}{left}"

    def is_still_proven(pods: Sequence[OperandPod]) -> bool:
        return (
            grounds(hold.pause, Scene(node, pods, view.policy, seen.has_seen_cc_end)) == pause.unchanged.fact
        )

    patch = merged(record, {"metadata": {"labels": labels}})
    # The policy warns of a lifted pause, unless it comes under the name that lifts on evidence.
    return Act(
        LIFT, node, patch, what, why, hold.pause, field_manager=UNPAUSE_MANAGER, holds_with=is_still_proven
    )


def _what_is_left(node: Node, pause: Pause, cures: Cures) -> str:
    if pause is Pause.DRIVER and _has_foreign_cordon(node):
        command = cures.kubectl("uncordon", node.name)
        return f". The node is cordoned; if that is the driver manager's cordon, run: {command}"
    if pause is Pause.VGPU and node.labels.get(VGPU_CONFIG_STATE) == FAILED:
        return f". To try the change again, run: {cures.restart(pause, node.name)}"
    return ""


def _has_foreign_cordon(node: Node) -> bool:
    return node.is_cordoned and not has_our_cordon(node)


def _report(node: Node, hold: Hold, why: str) -> Note:
    return Note(NOT_LIFTED, node, f"{hold.pause} holds {hold.operands}, and is not lifted: {why}", hold.pause)


def _cure(node: Node, hold: Hold, cures: Cures) -> str:
    unpause = cures.gpuwarden("unpause", node.name, *([] if hold.is_abandoned else ["--force"]))
    if hold.pause is Pause.MIG and not hold.is_abandoned:
        restart = cures.restart(Pause.MIG, node.name)
        return f"If the MIG manager's log shows that it gave up, restart it once: {restart}"
    if hold.pause is Pause.DRIVER and not hold.is_abandoned:
        explain = cures.gpuwarden("explain", node.name)
        return f"It may rightly wait hours for jobs. Do not restart it; see what it waits for: {explain}"
    if hold.pause is Pause.CC:
        return f"If the CC manager's log shows that no reset is under way, run: {unpause}"
    if hold.pause is Pause.VGPU and not hold.is_abandoned:
        return f"If the vGPU device manager's log shows that it has stopped, run: {unpause}"
    cordon = ", and see whether its cordon is left over" * (
        hold.pause is Pause.DRIVER and _has_foreign_cordon(node)
    )
    return f"Once nvidia-smi works on the node, run: {unpause}{cordon}"


FEATURE = Feature(
    "pauses", [LIFT], [NOT_LIFTED], lambda node: node.has_pause, _steps, {LIFT: _lifts_left}, _gauges
)
