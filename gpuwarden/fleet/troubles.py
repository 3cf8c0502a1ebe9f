"""What keeps a pod from being ready, by its status."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

from kubeio.logs import shorten
from kubeio.objects import Json, dig, listed, moment

PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_STILL_STARTING = ("", "PodInitializing", "ContainerCreating")
# Between its crashes a container runs, and a snapshot may catch it then.
_RESTARTS_OF_A_LOOP = 3
# The runtime could not run the command, so only the pod's events and status say why.
_NEVER_RAN = ("StartError", "ContainerCannotRun")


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
        return Trouble(Symptom.CANNOT_START, shorten(str(dig(status, "reason") or phase)), since=created)
    conditions = {str(dig(each, "type")): each for each in listed(status, "conditions")}
    if dig(scheduled := conditions.get("PodScheduled"), "status") == "False":
        why = dig(scheduled, "message") or dig(scheduled, "reason")
        return Trouble(Symptom.UNSCHEDULABLE, shorten(f"Unschedulable: {why}", 200), since=created)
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


def pull_failures_of(pod: Json) -> tuple[tuple[str, str], ...]:
    statuses = (*listed(pod, "status", "initContainerStatuses"), *listed(pod, "status", "containerStatuses"))
    reasons = ((str(dig(each, "name")), dig(each, "state", "waiting", "reason")) for each in statuses)
    return tuple((name, reason) for name, reason in reasons if reason in PULL_FAILURES)


def _of_container(status: Any, created: datetime | None, since: datetime | None) -> Trouble:
    name, restarts = shorten(str(dig(status, "name"))), dig(status, "restartCount")
    restarts = restarts if isinstance(restarts, int) else 0
    waiting = shorten(str(dig(status, "state", "waiting", "reason") or ""))
    last_end = dig(status, "state", "terminated") or dig(status, "lastState", "terminated")
    if waiting in PULL_FAILURES:
        return Trouble(Symptom.CANNOT_PULL, waiting, name, restarts, since)
    if waiting == "CrashLoopBackOff" or (restarts >= _RESTARTS_OF_A_LOOP and _has_crashed(last_end)):
        reason = " after ".join(filter(None, (waiting, _ending(last_end))))
        has_log = dig(last_end, "reason") not in _NEVER_RAN
        return Trouble(Symptom.CRASH_LOOP, reason, name, restarts, created, has_log)
    if waiting not in _STILL_STARTING:
        return Trouble(Symptom.CANNOT_START, waiting, name, restarts, since)
    started = moment(status, "state", "running", "startedAt")
    reason = waiting or _ending(dig(status, "state", "terminated")) or "not ready"
    return Trouble(Symptom.WAITING, reason, name, restarts, _latest(since, started), not waiting, started)


def _ending(end: Any) -> str:
    return shorten(f"{dig(end, 'reason') or 'Error'} with exit code {dig(end, 'exitCode')}") if end else ""


def _has_crashed(end: Any) -> bool:
    """A container that ran when its node went down ends as `Unknown`."""
    return bool(dig(end, "exitCode")) and dig(end, "reason") != "Unknown"


def _latest(*moments: datetime | None) -> datetime | None:
    return max(filter(None, moments), default=None)
