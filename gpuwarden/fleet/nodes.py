"""A node, and a pod on it, cut down to what the checks read."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from gpulabels.agent import HEALTHY_CONDITION, STUCK_CONDITION
from gpulabels.deploy import Pause
from gpulabels.keys import DEPLOY_PREFIX, NVIDIA_PREFIX, Labels
from kubeio.objects import Json, dig, listed
from webhook.writers import PAUSE_OF, WriterTable

AGENT_CONDITIONS = (HEALTHY_CONDITION, STUCK_CONDITION)
_DRIVER_MANAGER = "k8s-driver-manager"
_AWAITED_FILE = "/vgpu-manager-ready"


@dataclass(frozen=True, slots=True)
class Condition:
    status: str
    message: str
    heartbeat: datetime | None


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    version: str
    labels: Labels
    """Only those of `nvidia.com/`."""
    conditions: Mapping[str, Condition]
    """Only the agent's."""
    kubelet_heartbeat: datetime | None

    @classmethod
    def of(cls, node: Json) -> Self:
        metadata = node["metadata"]
        labels = {
            sys.intern(key): sys.intern(value)
            for key, value in (metadata.get("labels") or {}).items()
            if key.startswith(NVIDIA_PREFIX)
        }
        conditions = {
            each["type"]: Condition(
                str(each.get("status")),
                str(each.get("message") or each.get("reason") or "no reason is given"),
                _time(each.get("lastHeartbeatTime")),
            )
            for each in listed(node, "status", "conditions")
            if dig(each, "type") in ("Ready", *AGENT_CONDITIONS)
        }
        ready = conditions.pop("Ready", None)
        version = str(metadata.get("resourceVersion", ""))
        return cls(metadata["name"], version, labels, conditions, ready.heartbeat if ready else None)


@dataclass(frozen=True, slots=True)
class OperandPod:
    name: str
    phase: str
    operand: str | None
    """By the deploy label that it selects."""
    pause: Pause | None
    """The pause that a manager in this pod lays."""
    driver_manager_done: bool
    awaits_validator: bool
    """It has not got past a loop that waits for the sandbox validator's file."""

    @classmethod
    def of(cls, pod: Json, writers: WriterTable) -> Self:
        selector = dig(pod, "spec", "nodeSelector")
        keys = [
            key
            for key in map(str, selector if isinstance(selector, dict) else ())
            if key.startswith(DEPLOY_PREFIX)
        ]
        writer = writers.of_account(str(dig(pod, "spec", "serviceAccountName")))
        pause = PAUSE_OF.get(writer) if writer else None
        inits = listed(pod, "spec", "initContainers")
        if any(dig(each, "name") == _DRIVER_MANAGER for each in inits):
            pause = Pause.DRIVER
        awaits = any(
            _AWAITED_FILE in str([dig(each, "command"), dig(each, "args")])
            and not _has_completed(pod, dig(each, "name"))
            for each in inits
        )
        phase = str(dig(pod, "status", "phase") or "Pending")
        operand = keys[0].removeprefix(DEPLOY_PREFIX) if keys else None
        name = str(dig(pod, "metadata", "name"))
        return cls(name, phase, operand, pause, _has_completed(pod, _DRIVER_MANAGER), awaits)

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def _has_completed(pod: Json, init_container: str) -> bool:
    exits = [
        dig(each, "state", "terminated", "exitCode")
        for each in listed(pod, "status", "initContainerStatuses")
        if dig(each, "name") == init_container
    ]
    # After a reboot a pod can be Running while its init containers run again.
    return exits == [0] if exits else dig(pod, "status", "phase") == "Running"


def _time(text: Any) -> datetime | None:
    with suppress(TypeError, ValueError):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None
