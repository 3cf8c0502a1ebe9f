"""A `gpu.deploy.*` value read as a setting plus the pauses that node managers hold on it."""

from dataclasses import dataclass
from typing import Self

from gpulabels.keys import Labels, is_deploy_key
from gpulabels.managers import MANAGERS, Pause, announced_changes

# The field manager under which `gpuwarden unpause` writes, so that the policy can tell it from a person.
UNPAUSE_MANAGER = "gpuwarden-unpause"
# In which the repair policy tells the guard what it has repaired.
TRACE_ANNOTATION = "gpuwarden.dev/repaired"


_PAUSES = {pause.value: pause for pause in Pause}


@dataclass(frozen=True, slots=True)
class DeployValue:
    setting: str
    pauses: frozenset[Pause] = frozenset()

    @classmethod
    def parse(cls, value: str) -> Self:
        words = value.split("_")
        pauses = frozenset(_PAUSES[word] for word in words if word in _PAUSES)
        if not pauses:
            return cls(value)
        # Stripped, so that the setting is a valid label value once it stands alone.
        setting = "_".join(word for word in words if word not in _PAUSES).strip("_.-")
        return cls(setting or "true", pauses)

    def __str__(self) -> str:
        if not self.pauses:
            return self.setting
        front = [] if self.setting in ("true", "") else [self.setting]
        return "_".join(front + [pause.value for pause in Pause if pause in self.pauses])

    def with_pause(self, pause: Pause) -> "DeployValue":
        return DeployValue(self.setting, self.pauses | {pause})

    def without_pause(self, pause: Pause) -> "DeployValue":
        return DeployValue(self.setting, self.pauses - {pause})


def paused_keys(labels: Labels) -> dict[Pause, list[str]]:
    """The deploy labels that each pause on a node holds."""
    held: dict[Pause, list[str]] = {}
    for key in sorted(filter(is_deploy_key, labels)):
        for pause in DeployValue.parse(labels[key]).pauses:
            held.setdefault(pause, []).append(key)
    return {pause: held[pause] for pause in Pause if pause in held}


def at_work(labels: Labels) -> set[Pause]:
    """The managers that hold a pause or announce a change. Labels cannot tell whether one has died since."""
    return {*paused_keys(labels), *announced_changes(labels)}


def is_in_fragile_change(labels: Labels) -> bool:
    return any(MANAGERS[pause].is_fragile for pause in at_work(labels))
