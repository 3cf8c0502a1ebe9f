"""How a node's labels show that a node manager is at work."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpulabels import keys
from gpulabels.deploy import Pause, paused_keys
from gpulabels.keys import Labels
from gpulabels.operands import DRA_OPERANDS


@dataclass(frozen=True)
class Manager:
    config_key: str = ""
    """The label in which a person asks for a change."""
    state_key: str = ""
    """The label in which the manager reports on it."""
    busy_states: tuple[str, ...] = ()
    """With none, a change shows only as a state that differs from the config."""
    final_states: tuple[str, ...] = ()
    """Written after its last resume, so a pause that is left then will stay."""
    is_fragile: bool = False
    """It writes under a version lock and never retries, so any other write can break its change."""

    def announces_change(self, labels: Labels) -> bool:
        config, state = labels.get(self.config_key), labels.get(self.state_key)
        if self.busy_states:
            return state in self.busy_states
        return bool(config and state) and state not in (config, FAILED)


FAILED = "failed"
SUCCESS = "success"
_BUSY, _FINAL = ("pending", "rebooting"), (SUCCESS, FAILED)

_OF_CONTAINERS = ("device-plugin", "gpu-feature-discovery", "dcgm", "dcgm-exporter")
_OF_VMS = ("sandbox-device-plugin", "sandbox-validator")

# The operands that a manager pauses, and whose pods must go before it starts its work.
AWAITED_BY: Mapping[Pause, tuple[str, ...]] = {
    Pause.MIG: _OF_CONTAINERS,
    Pause.VGPU: _OF_VMS,
    Pause.CC: (*_OF_VMS, "vgpu-device-manager"),
    Pause.DRIVER: (
        *_OF_CONTAINERS,
        *_OF_VMS,
        *("operator-validator", "container-toolkit", "mig-manager", "vgpu-device-manager"),
        *DRA_OPERANDS,
    ),
}

MANAGERS: Mapping[Pause, Manager] = {
    Pause.MIG: Manager(keys.MIG_CONFIG, keys.MIG_CONFIG_STATE, _BUSY, _FINAL),
    Pause.VGPU: Manager(keys.VGPU_CONFIG, keys.VGPU_CONFIG_STATE, _BUSY, _FINAL, is_fragile=True),
    Pause.CC: Manager(keys.CC_MODE, keys.CC_MODE_STATE, is_fragile=True),
    Pause.DRIVER: Manager(),
}


def announced_changes(labels: Labels) -> list[Pause]:
    """The managers whose state says that they are at work. With the operands off, there is no pause."""
    return [pause for pause, manager in MANAGERS.items() if manager.announces_change(labels)]


def at_work(labels: Labels) -> set[Pause]:
    """The managers that hold a pause or announce a change. Labels cannot tell whether one has died since."""
    return {*paused_keys(labels), *announced_changes(labels)}


def is_in_fragile_change(labels: Labels) -> bool:
    return any(MANAGERS[pause].is_fragile for pause in at_work(labels))
