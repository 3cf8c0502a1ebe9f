"""What keeps a pod from being ready, by its status."""

import sys
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

from gpuwarden.evidence.masking import end_of, masked
from kubeio.logs import shorten
from kubeio.objects import Json, container_statuses, dig, listed, moment

PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
MOST_OF_A_MESSAGE = 2000
_STILL_STARTING = ("", "PodInitializing", "ContainerCreating")
# Between its crashes a container runs, and a snapshot may catch it then.
_RESTARTS_OF_A_LOOP = 3
# Restarts add up over months, and a crash after a run this long is not part of a loop.
_SOUND_RUN = timedelta(hours=1)
# The runtime could not run the command, so only the pod's events and status say why.
NEVER_RAN = ("StartError", "ContainerCannotRun")


class Symptom(StrEnum):
    UNSCHEDULABLE = "cannot be scheduled"
    CANNOT_PULL = "cannot pull its image"
    CRASH_LOOP = "is crash-looping"
    CANNOT_START = "cannot start"
    WAITING = "is waiting"


@dataclass(frozen=True, slots=True)
class Trouble:
    symptom: Symptom
    reason: str
    container: str = ""
    restarts: int = 0
    since: datetime | None = None
    """The latest sign of progress."""
    has_log: bool = False
    runs_since: datetime | None = None
    """Of a container that runs, and is not done or not ready."""
    message: str = ""
    """What the kubelet, the runtime or the container itself said."""
    runs_again: bool = False
    """Its present run is not the one that failed."""
    exit_code: str = ""

    def __str__(self) -> str:
        if not self.container:
            return f"its pod {self.symptom} ({self.reason})"
        restarts = f"{self.restarts:,} restart{'s' * (self.restarts != 1)}"
        return f"the container {self.container} {self.symptom} ({self.reason}, {restarts})"


def trouble_of(pod: Json) -> Trouble | None:
    status, created = pod.get("status"), moment(pod, "metadata", "creationTimestamp")
    if dig(pod, "metadata", "deletionTimestamp"):
        return Trouble(Symptom.WAITING, "Terminating", since=moment(pod, "metadata", "deletionTimestamp"))
    if (phase := dig(status, "phase")) in ("Succeeded", "Failed"):
        reason = shorten(str(dig(status, "reason") or phase))
        return Trouble(Symptom.CANNOT_START, reason, since=created, message=_message(status))
    conditions = {str(dig(each, "type")): each for each in listed(status, "conditions")}
    if dig(scheduled := conditions.get("PodScheduled"), "status") == "False":
        why = dig(scheduled, "message") or dig(scheduled, "reason")
        return Trouble(Symptom.UNSCHEDULABLE, shorten(masked(f"Unschedulable: {why}"), 200), since=created)
    if dig(conditions.get("Ready"), "status") == "True":
        return None
    since = _latest(created, moment(conditions.get("Ready"), "lastTransitionTime"))
    for each in listed(status, "initContainerStatuses"):
        # A sidecar never completes.
        if dig(each, "state", "terminated", "exitCode") != 0 and dig(each, "ready") is not True:
            return _of_container(each, created, since)
    troubles = [
        _of_container(each, created, since)
        for each in listed(status, "containerStatuses")
        if not dig(each, "ready") and (dig(each, "ready") is False or dig(each, "state", "running") is None)
    ]
    if troubles:
        return min(troubles, key=lambda each: each.symptom is Symptom.WAITING)
    return None if phase == "Running" else Trouble(Symptom.WAITING, "Pending", since=since)


def ready_since_of(pod: Json) -> datetime | None:
    """None too for a pod in a crash loop, which without a probe is Ready for a moment after each restart."""
    for each in listed(pod, "status", "conditions"):
        if dig(each, "type") == "Ready" and dig(each, "status") == "True":
            is_looping = any(
                _keeps_crashing(each, even_cleanly=True)
                for each in listed(pod, "status", "containerStatuses")
            )
            return None if is_looping else moment(each, "lastTransitionTime")
    return None


def pull_failures_of(pod: Json) -> tuple[tuple[str, str], ...]:
    reasons = (
        (str(dig(each, "name")), dig(each, "state", "waiting", "reason")) for each in container_statuses(pod)
    )
    return tuple((name, reason) for name, reason in reasons if reason in PULL_FAILURES)


def _of_container(status: Any, created: datetime | None, since: datetime | None) -> Trouble:
    name, restarts, last_end = shorten(str(dig(status, "name"))), _restarts(status), _last_end(status)
    waiting = shorten(str(dig(status, "state", "waiting", "reason") or ""))
    said = _message(dig(status, "state", "waiting"))
    if waiting in PULL_FAILURES:
        return Trouble(Symptom.CANNOT_PULL, waiting, name, restarts, since, message=said)
    if waiting == "CrashLoopBackOff" or _keeps_crashing(status):
        reason = " after ".join(filter(None, (waiting, _ending(last_end))))
        has_log = dig(last_end, "reason") not in NEVER_RAN
        return Trouble(
            Symptom.CRASH_LOOP,
            reason,
            name,
            restarts,
            created,
            has_log,
            message=_message(last_end),
            exit_code=str(dig(last_end, "exitCode")),
            runs_again=dig(status, "state", "running") is not None,
        )
    if waiting not in _STILL_STARTING:
        return Trouble(Symptom.CANNOT_START, waiting, name, restarts, since, message=said)
    started = moment(status, "state", "running", "startedAt")
    reason = waiting or _ending(dig(status, "state", "terminated")) or "not ready"
    return Trouble(
        Symptom.WAITING,
        reason,
        name,
        restarts,
        _latest(since, started),
        not waiting,
        started,
        said or _message(dig(status, "state", "terminated")),
    )


def _message(state: Any) -> str:
    """The end of it, since a container's message may be the end of its log."""
    return sys.intern(end_of(str(dig(state, "message") or ""), MOST_OF_A_MESSAGE))


def _ending(end: Any) -> str:
    return shorten(f"{dig(end, 'reason') or 'Error'} with exit code {dig(end, 'exitCode')}") if end else ""


def _restarts(status: Any) -> int:
    return count if isinstance(count := dig(status, "restartCount"), int) else 0


def _last_end(status: Any) -> Any:
    return dig(status, "state", "terminated") or dig(status, "lastState", "terminated")


def _keeps_crashing(status: Any, *, even_cleanly: bool = False) -> bool:
    if _restarts(status) < _RESTARTS_OF_A_LOOP:
        return False
    end = _last_end(status)
    # A container that ran when its node went down ends as `Unknown`.
    if not (dig(end, "exitCode") or (even_cleanly and end)) or dig(end, "reason") == "Unknown":
        return False
    started, finished = moment(end, "startedAt"), moment(end, "finishedAt")
    # One that never ran is said to have started in 1970.
    return dig(end, "reason") in NEVER_RAN or not (started and finished and finished - started > _SOUND_RUN)


def _latest(*moments: datetime | None) -> datetime | None:
    return max(filter(None, moments), default=None)
