"""What a plan is made of: acts, which are written, and notes, which are only told."""

from dataclasses import dataclass
from datetime import datetime
from enum import Enum, StrEnum

from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import Mode
from gpulabels.managers import Pause
from gpuwarden.objects.node import Node
from kubeio.objects import Json


class Feature(StrEnum):
    QUARANTINE = "quarantine"
    PAUSES = "pauses"
    STARTUP = "startup"

    def mode(self, config: Config) -> Mode:
        mode: Mode = getattr(config.controller, self).mode
        return Mode.REPORT if config.trial and mode is Mode.ENFORCE else mode


class ActKind(Enum):
    """The most urgent first: its name in metrics, its Event's reason, and that reason under `report`."""

    CLOSE = ("close", "NodeClosed", "WouldCloseNode", Feature.QUARANTINE, True)
    RESTORE = ("restore", "ClosureRestored", "WouldRestoreClosure", Feature.QUARANTINE, True)
    RETAINT = ("retaint", "TaintChanged", "WouldChangeTaint", Feature.QUARANTINE, False)
    LIFT = ("lift", "PauseLifted", "WouldLiftPause", Feature.PAUSES, False)
    OPEN = ("open", "NodeOpened", "WouldOpenNode", Feature.STARTUP, False)
    OPEN_LATE = ("open-late", "NodeOpenedLate", "WouldOpenNodeLate", Feature.STARTUP, True)
    REOPEN = ("reopen", "NodeReopened", "WouldReopenNode", Feature.QUARANTINE, False)
    FORGET = ("forget", "ClosureForgotten", "WouldForgetClosure", Feature.QUARANTINE, False)

    def __init__(self, label: str, reason: str, would: str, feature: Feature, is_warning: bool) -> None:
        self.label, self.reason, self.would = label, reason, would
        self.feature, self.is_warning = feature, is_warning


class Wait(Enum):
    """Why a node waits: its name in metrics, and the reason of the Event that says so, if one does."""

    CAP = ("cap", "QuarantineCapReached")
    RELEASE = ("release", "NodeAwaitsRelease")
    FRAGILE_CHANGE = ("fragile-change", "WriteDeferred")
    HANDS_OFF = ("hands-off", "")
    UNREADABLE = ("unreadable-record", "RecordUnreadable")
    STARTUP = ("startup", "")
    STARTUP_OVERDUE = ("startup-overdue", "StartupOverdue")
    PAUSE = ("pause", "PauseNotLifted")

    def __init__(self, label: str, reason: str) -> None:
        self.label, self.reason = label, reason


@dataclass(frozen=True)
class Act:
    action: ActKind
    node: Node
    """As it was judged. The write is locked to this version."""
    patch: Json
    what: str
    """The act, as in "close the node"."""
    why: str
    pause: Pause | None = None


@dataclass(frozen=True)
class Note:
    wait: Wait
    node: Node
    message: str = ""
    pause: Pause | None = None


Step = Act | Note


@dataclass(frozen=True)
class Now:
    wall: datetime
    """For what is stored, or compared with what others stored."""
    steady: float
    """Monotonic seconds, for how long something has been seen."""
