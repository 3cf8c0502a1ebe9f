"""Lifts a pause that is proven abandoned, and reports the others with their cure. No I/O."""

from collections.abc import Iterator
from datetime import timedelta

from gpuconfig.writers import ACCOUNTS, Writer
from gpulabels.deploy import DeployValue
from gpulabels.keys import DEPLOY_PREFIX, VGPU_CONFIG_STATE
from gpulabels.managers import FAILED, Pause
from gpuwarden.controller.observed import ObservedNode, SeenPause
from gpuwarden.controller.steps import Act, ActKind, Note, Now, Step, Wait
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.pauses import Hold
from gpuwarden.fleet.quarantine import merged
from gpuwarden.objects.controller_record import Lift, record_on
from gpuwarden.objects.node import Node

MOST_A_MINUTE = 10
_MOST_A_DAY = 3
_DAY = timedelta(days=1)
# Past the MIG manager's five waits of five minutes.
_LONGER_THAN_A_CHANGE = 1800


def pause_steps(seen: ObservedNode, fleet: Fleet, now: Now) -> Iterator[Step]:
    """The limit for the whole fleet is the caller's to keep."""
    node, after = seen.node, fleet.config.controller.pauses.after_seconds
    for hold in fleet.holds.get(node.name, ()):
        pause, age = seen.pauses[hold.pause], now.steady - seen.pauses[hold.pause].since
        if pause.proof.keys and pause.unchanged.age(now) >= after:
            yield _lift(node, hold, pause, fleet, now)
        elif age >= max(after, _LONGER_THAN_A_CHANGE) or (
            hold.is_abandoned and age >= after and not pause.proof.keys
        ):
            doubt = "its proof keeps changing" if pause.proof.keys else pause.proof.words
            yield _report(node, hold, f"{doubt}. {_cure(node, hold, fleet)}")


def _lift(node: Node, hold: Hold, pause: SeenPause, fleet: Fleet, now: Now) -> Step:
    ledger = record_on(node)
    today = tuple(each for each in ledger.lifts if now.wall - each.at < _DAY)
    if sum(each.pause == hold.pause for each in today) >= _MOST_A_DAY:
        why = f"it was lifted {_MOST_A_DAY} times in the last day. Read the log of the {hold.pause.owner}"
        return _report(node, hold, f"{why}, and then run: {fleet.cures.gpuwarden('unpause', node.name)}")
    keys = pause.proof.keys
    labels = {key: str(DeployValue.parse(node.labels[key]).without_pause(hold.pause)) for key in keys}
    record = ledger.patch(lifts=(*today, Lift(now.wall, hold.pause.value)))
    what = f"lift {hold.pause} from {', '.join(key.removeprefix(DEPLOY_PREFIX) for key in keys)}"
    why = f"for {pause.unchanged.age(now):.0f} s {pause.proof.words}{_what_is_left(node, hold.pause, fleet)}"
    return Act(ActKind.LIFT, node, merged(record, {"metadata": {"labels": labels}}), what, why, hold.pause)


def _what_is_left(node: Node, pause: Pause, fleet: Fleet) -> str:
    if pause is Pause.DRIVER and node.is_cordoned:
        command = fleet.cures.kubectl("uncordon", node.name)
        return f". The node is cordoned; if that is the driver manager's cordon, run: {command}"
    if pause is Pause.VGPU and node.labels.get(VGPU_CONFIG_STATE) == FAILED:
        return f". To try the change again, run: {_restart(Writer.VGPU_MANAGER, node, fleet)}"
    return ""


def _report(node: Node, hold: Hold, why: str) -> Note:
    return Note(Wait.PAUSE, node, f"{hold.pause} holds {hold.operands}, and is not lifted: {why}", hold.pause)


def _cure(node: Node, hold: Hold, fleet: Fleet) -> str:
    unpause = fleet.cures.gpuwarden("unpause", node.name, *([] if hold.is_abandoned else ["--force"]))
    if hold.pause is Pause.MIG and not hold.is_abandoned:
        restart = _restart(Writer.MIG_MANAGER, node, fleet)
        return f"If the MIG manager's log shows that it gave up, restart it once: {restart}"
    if hold.pause is Pause.DRIVER and not hold.is_abandoned:
        explain = fleet.cures.gpuwarden("explain", node.name)
        return f"It may rightly wait hours for jobs. Do not restart it; see what it waits for: {explain}"
    if hold.pause is Pause.CC:
        return f"If the CC manager's log shows that no reset is under way, run: {unpause}"
    if hold.pause is Pause.VGPU and not hold.is_abandoned:
        return f"If the vGPU device manager's log shows that it has stopped, run: {unpause}"
    cordon = ", and see whether its cordon is left over" * (hold.pause is Pause.DRIVER and node.is_cordoned)
    return f"Once nvidia-smi works on the node, run: {unpause}{cordon}"


def _restart(manager: Writer, node: Node, fleet: Fleet) -> str:
    return fleet.cures.restart(ACCOUNTS[manager][0], node.name)
