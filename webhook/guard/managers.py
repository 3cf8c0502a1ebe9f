"""Repairs a node manager's write: it may add or remove its own pause, and nothing else.

A manager never reads again after a denial, so there is none here.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpuconfig.rules import GuardRule
from gpulabels.deploy import DeployValue
from gpulabels.keys import MAX_VALUE_LENGTH, deploy_key, is_deploy_key
from gpulabels.managers import MANAGERS, Pause
from webhook.findings import Finding
from webhook.guard.repairs import repair
from webhook.review import Change, LabelWrite

_DRIVER = deploy_key("driver")
_VGPU_DEVICE_MANAGER = deploy_key("vgpu-device-manager")


class _Kept(NamedTuple):
    rule: GuardRule
    value: str | None
    reason: str


def judge_manager(write: LabelWrite, own: Pause) -> Iterator[Finding]:
    changes = [change for change in write.changes() if is_deploy_key(change.key)]
    is_pause = _is_pause(changes, write, own)
    vgpu_manager_held_by = _pauses_on_vgpu_manager(write, own, is_pause)
    for change in changes:
        kept = _keep(change, own, is_pause, vgpu_manager_held_by)
        if kept and kept.value != change.sent:
            yield repair(kept.rule, change, kept.value, kept.reason)


def _is_pause(changes: list[Change], write: LabelWrite, own: Pause) -> bool:
    """Whether the request pauses operands. An old `false` looks the same in a pause and in a resume."""
    moves = {(own in (change.live or ""), own in (change.sent or "")) for change in changes}
    if (False, True) in moves:
        return True
    # A manager that starts again, or pauses the DRA driver in a second request, finds its pause laid already.
    is_laid = any(own in write.sent.get(deploy_key(operand), "") for operand in MANAGERS[own].awaits)
    return is_laid and (True, False) not in moves


def _pauses_on_vgpu_manager(write: LabelWrite, own: Pause, is_pause: bool) -> frozenset[Pause]:
    """What holds the vGPU device manager's own label once this write is repaired."""
    change = Change(
        _VGPU_DEVICE_MANAGER, *(side.get(_VGPU_DEVICE_MANAGER) for side in (write.live, write.sent))
    )
    kept = _keep(change, own, is_pause, frozenset())
    return DeployValue.parse((kept.value if kept else change.sent) or "").pauses - {Pause.VGPU}


def _keep(change: Change, own: Pause, is_pause: bool, vgpu_manager_held_by: frozenset[Pause]) -> _Kept | None:
    """The value that the label is to have, or None to let the sent one land."""
    if change.live == "false":
        return _Kept(GuardRule.MANAGER_OPT_OUT, "false", "the operand is switched off on this node")
    if own is Pause.DRIVER and change.key == _DRIVER and change.sent == "pre-installed":
        return None
    if not change.live:
        if not change.sent or (own is Pause.MIG and change.sent in ("true", Pause.MIG)):
            return None
        return _Kept(GuardRule.MANAGER_UNSET, change.live, "a pause or resume does not bring a label back")

    live = DeployValue.parse(change.live)
    # The manager will wait for this operand's pod to go, whatever it had read.
    is_old_off = is_pause and change.sent in ("false", "")
    pausing = is_old_off or own in DeployValue.parse(change.sent or "").pauses
    merged = live.with_pause(own) if pausing else live.without_pause(own)
    reason = f"the {own.owner} may only add or remove its own pause"
    if vgpu_manager_held_by and Pause.VGPU in merged.pauses:
        merged = merged.without_pause(Pause.VGPU)
        reason = "the vGPU device manager is being stopped and could not lift its pause"
        if own in vgpu_manager_held_by:
            # An old "" or `false` carries no pause, and the operand must not start in mid-change.
            merged = merged.with_pause(own)

    if merged == live:
        return _Kept(GuardRule.MANAGER_OWN_PAUSE, change.live, reason)
    if len(str(merged)) > MAX_VALUE_LENGTH:
        return _Kept(GuardRule.MANAGER_OWN_PAUSE, change.live, "one more pause would not fit in a label")
    return _Kept(GuardRule.MANAGER_OWN_PAUSE, str(merged), reason)
