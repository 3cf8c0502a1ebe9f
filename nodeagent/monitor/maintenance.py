"""When the agent must keep away from the GPUs or from the Node, and how old each pause is. No I/O."""

from collections.abc import Mapping

from gpulabels import keys, operands
from gpulabels.deploy import paused_keys
from gpulabels.keys import Labels
from gpulabels.managers import MANAGERS, Pause, announced_changes
from gpulabels.operands import CONTAINER, VM_PASSTHROUGH, VM_VGPU

# The names under which the state file keeps a change that a manager announces in its state label.
_CHANGES = {pause: f"{pause.name.lower()}-change" for pause, manager in MANAGERS.items() if manager.state_key}
_OWNERS = {pause.value: pause for pause in Pause} | {name: pause for pause, name in _CHANGES.items()}
_FRAGILE = {pause: manager for pause, manager in MANAGERS.items() if manager.is_fragile}
_FRAGILE_LABELS = [key for manager in _FRAGILE.values() for key in (manager.config_key, manager.state_key)]
_VM_OPERANDS = {*operands.OPERANDS_OF[VM_PASSTHROUGH], *operands.OPERANDS_OF[VM_VGPU]}


class Maintenance:
    def __init__(self, stuck_after: float, settle: float, since: Mapping[str, float]) -> None:
        """`since` says when each pause or change began, as an earlier agent saw it."""
        self.stuck_after = stuck_after
        self.since = {name: start for name, start in since.items() if name in _OWNERS}
        self._settle = settle
        self._fragile_state: dict[str, str] = {}
        self._quiet_until = 0.0

    def observe(self, labels: Labels, now: float) -> None:
        # `min`, in case the clock was set back across a reboot.
        self.since = {name: min(self.since.get(name, now), now) for name in _activities(labels)}
        # A new config starts a change, and the last write of one comes after its resume. The first sight
        # counts too, since a change may have ended a moment before this process began.
        state = {key: labels[key] for key in _FRAGILE_LABELS if key in labels}
        state |= {name: "" for name in self.since if _OWNERS[name] in _FRAGILE}
        if state != self._fragile_state:
            self._fragile_state, self._quiet_until = state, now + self._settle

    def pauses(self) -> dict[Pause, float]:
        """When each pause on the node began."""
        return {pause: self.since[pause] for pause in Pause if pause in self.since}

    def stuck(self, now: float) -> dict[Pause, float]:
        return {pause: start for pause, start in self.pauses().items() if now - start >= self.stuck_after}

    def probes_wait_for(self, now: float) -> Pause | None:
        if Pause.DRIVER in self.since:
            return Pause.DRIVER
        return next(iter(self._at_work(now)), None)

    def may_write(self, now: float) -> bool:
        settling = 0 < self._quiet_until - now <= self._settle
        return not settling and not any(manager in _FRAGILE for manager in self._at_work(now))

    def _at_work(self, now: float) -> list[Pause]:
        return [_OWNERS[name] for name, start in self.since.items() if now - start < self.stuck_after]


def workload(labels: Labels) -> str:
    """The node's own label, or else the policy's default, which shows in the operands chosen for it."""
    runs_containers = any(operands.is_on(labels, name) for name in operands.OPERANDS_OF[CONTAINER])
    if runs_containers and not any(_is_chosen(labels, name) for name in _VM_OPERANDS):
        return CONTAINER  # The operator ignores the node's label while sandbox workloads are off.
    if (named := labels.get(keys.WORKLOAD_CONFIG)) in (CONTAINER, VM_PASSTHROUGH, VM_VGPU):
        return named
    for operand, mode in (("vfio-manager", VM_PASSTHROUGH), ("vgpu-device-manager", VM_VGPU)):
        if _is_chosen(labels, operand):
            return mode
    return CONTAINER


def _is_chosen(labels: Labels, operand: str) -> bool:
    return operands.setting_of(labels, operand) not in ("", "false")


def _activities(labels: Labels) -> list[str]:
    return [pause.value for pause in paused_keys(labels)] + [_CHANGES[m] for m in announced_changes(labels)]
