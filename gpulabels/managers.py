"""The one table of NVIDIA's node managers: who each is, what it pauses, and how its labels show its work."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from gpulabels import keys
from gpulabels.keys import DRA_OPERANDS, Labels

FAILED = "failed"
SUCCESS = "success"
OPERATORS_FIELD_MANAGER = "gpu-operator"


class Pause(StrEnum):
    """Each manager's own spelling, in the order in which a value lists them.

    The driver manager appends its pause and looks for it at the end, so it comes last.
    """

    MIG = "paused-for-mig-change"
    VGPU = "paused-for-vgpu-change"
    CC = "paused-for-cc-mode-change"
    DRIVER = "paused-for-driver-upgrade"

    @property
    def owner(self) -> str:
        return MANAGERS[self].title


@dataclass(frozen=True)
class Manager:
    name: str
    """In the config and in metrics."""
    title: str
    field_manager: str
    """Its name in a Node's `managedFields`."""
    accounts: tuple[str, ...]
    """Its service accounts in the operator's namespace. `*` stands for any characters."""
    hosts: tuple[str, ...]
    """The operands in whose pods it runs."""
    awaits: tuple[str, ...]
    """The operands that it pauses, and whose pods must go before it starts its work."""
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


_STATES = ("pending", "rebooting"), (SUCCESS, FAILED)
_OF_CONTAINERS = ("device-plugin", "gpu-feature-discovery", "dcgm", "dcgm-exporter")
_OF_VMS = ("sandbox-device-plugin", "sandbox-validator")
_ABOVE_THE_DRIVER = ("operator-validator", "container-toolkit", "mig-manager", "vgpu-device-manager")

# fmt: off
MANAGERS: Mapping[Pause, Manager] = {
    Pause.MIG: Manager(
        "mig-manager", "MIG manager", "nvidia-mig-manager", ("nvidia-mig-manager",), ("mig-manager",),
        _OF_CONTAINERS, keys.MIG_CONFIG, keys.MIG_CONFIG_STATE, *_STATES),
    Pause.VGPU: Manager(
        "vgpu-device-manager", "vGPU device manager", "nvidia-k8s-vgpu-dm", ("nvidia-vgpu-device-manager",),
        ("vgpu-device-manager",), _OF_VMS, keys.VGPU_CONFIG, keys.VGPU_CONFIG_STATE, *_STATES,
        is_fragile=True),
    Pause.CC: Manager(
        "cc-manager", "CC manager", "OpenAPI-Generator", ("nvidia-cc-manager",), ("cc-manager",),
        (*_OF_VMS, "vgpu-device-manager"), keys.CC_MODE, keys.CC_MODE_STATE, is_fragile=True),
    Pause.DRIVER: Manager(
        "driver-manager", "driver manager", "driver-manager",
        ("nvidia-driver", "nvidia-vgpu-manager", "nvidia-vfio-manager",
         "nvidia-gpu-driver-*", "nvidia-vgpu-driver-*", "nvidia-vgpu-manager-*"),
        ("driver", "vgpu-manager", "vfio-manager"),
        (*_OF_CONTAINERS, *_OF_VMS, *_ABOVE_THE_DRIVER, *DRA_OPERANDS)),
}
# fmt: on


def announced_changes(labels: Labels) -> list[Pause]:
    """The managers whose state says that they are at work. With the operands off, there is no pause."""
    return [pause for pause, manager in MANAGERS.items() if manager.announces_change(labels)]
