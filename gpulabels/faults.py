"""What the agent records on its Node as facts, so that no program has to read a condition's message.

Each record is the JSON of one of these classes, with a field that is at its default left out.
"""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

FAULTS_VERSION = 1
STUCK_PAUSES_VERSION = 1


class Remedy(StrEnum):
    RESET = "reset"
    REBOOT = "reboot"
    REPLACE = "replace"
    INSPECT = "inspect"
    """A person has to look, as at a power cable. A reboot will not mend it."""


@dataclass(frozen=True)
class StandingFault:
    reason: str
    """As in the condition `GPUHealthy`."""
    remedy: Remedy
    since: datetime
    boot: str = ""
    """The id of the boot in which it was last seen."""
    gpu: int | None = None
    """NVML's index. A fault of the whole node has no index, UUID or address, unless it is an NVSwitch's."""
    uuid: str = ""
    address: str = ""
    xid: int | None = None
    """The number of the Xid, or of the SXid."""


@dataclass(frozen=True)
class FaultRecord:
    """The annotation `gpuwarden.dev/faults`. It is absent while nothing has failed."""

    version: int
    faults: tuple[StandingFault, ...] = ()


@dataclass(frozen=True)
class StuckPauses:
    """The annotation `gpuwarden.dev/stuck-pauses`. It is written with the condition `GPUOperandsStuck`."""

    version: int
    pauses: tuple[str, ...] = ()
