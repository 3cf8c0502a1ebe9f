"""A node, cut down to what the checks read."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from gpulabels.agent import (
    HEALTHY_CONDITION,
    HEARTBEAT_SECONDS,
    INVENTORY_ANNOTATION,
    OWN_CONDITIONS,
    OWNED_LABELS_ANNOTATION,
)
from gpulabels.controller import STARTUP_TAINT, WAS_CORDONED_ANNOTATION, cordon_owners
from gpulabels.keys import (
    GPU_PRESENT,
    GPU_PRODUCT,
    NVIDIA_PREFIX,
    UPGRADE_STATE,
    Labels,
    is_deploy_key,
)
from gpulabels.operands import ALL_OPERANDS
from gpulabels.repair import REPAIR_CONDITION
from gpulabels.resources import device_count, is_gpu_resource, may_be_gpu_resource
from gpulabels.upgrade import STATES_UNDER_WAY
from gpuwarden.objects.alarms import Alarm
from gpuwarden.objects.clouds import has_gpus_by_cloud
from gpuwarden.objects.inventory import uuids_in
from gpuwarden.objects.label_writes import label_writes_in
from gpuwarden.objects.taints import CORDON, Taint
from kubeio.objects import NODES, Json, dig, listed, mapping, moment

SILENT_AFTER = timedelta(seconds=3 * HEARTBEAT_SECONDS)

# A display controller of NVIDIA's, in any of the spellings that NFD can be configured to give it.
_NFD_GPU = re.compile(r"feature\.node\.kubernetes\.io/pci-(03(0[02])?_)?10de(_\w+)?\.present")
_DRIVER_VERSION = "nvidia.com/cuda.driver-version.full"
_OLD_DRIVER_VERSION = tuple(f"nvidia.com/cuda.driver.{part}" for part in ("major", "minor", "rev"))
_KEPT_ANNOTATIONS = ("gpuwarden.dev/", NVIDIA_PREFIX)
_LARGE_ANNOTATIONS = (INVENTORY_ANNOTATION, OWNED_LABELS_ANNOTATION)


@dataclass(frozen=True, slots=True)
class Condition:
    status: str
    message: str
    heartbeat: datetime | None
    reason: str = ""
    since: datetime | None = None

    @classmethod
    def of(cls, condition: Json) -> Self:
        reason = str(condition.get("reason") or "")
        return cls(
            str(condition.get("status")),
            sys.intern(str(condition.get("message") or reason or "no reason is given")),
            moment(condition, "lastHeartbeatTime"),
            sys.intern(reason),
            moment(condition, "lastTransitionTime"),
        )


class System(NamedTuple):
    """As the kubelet reports it. What it does not report is empty."""

    kernel: str = ""
    os_image: str = ""
    runtime: str = ""
    kubelet: str = ""
    handlers: tuple[str, ...] = ()
    """The names of the container runtime's."""


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    version: str
    labels: Labels
    """Only those of `nvidia.com/`."""
    conditions: Mapping[str, Condition]
    """Only the agent's."""
    uid: str
    all_labels: Labels
    annotations: Mapping[str, str]
    """Only the small ones of ours and of NVIDIA's."""
    created: datetime | None
    ready: Condition | None
    is_cordoned: bool
    cordoned_at: datetime | None
    taints: tuple[Taint, ...]
    capacity: Mapping[str, int]
    """Only the resources that may be GPUs."""
    allocatable: Mapping[str, int] | None
    """Likewise. None if the kubelet has reported none at all, as in a manifest."""
    stored_taints: tuple[Json, ...]
    """With every field, since a write has to send the others' taints back."""
    cordoned_by: tuple[str, ...]
    """The field managers of its cordon."""
    written_by: Mapping[str, str]
    """For each `nvidia.com/` label that one of NVIDIA's programs wrote last, its field manager."""
    system: System
    alarms: tuple[Alarm, ...]
    is_deleted: bool
    asked_at: datetime | None
    """The last write of whoever set a config label. Known only from `managedFields`, as is the next."""
    switched_at: datetime | None
    """The last write of whoever set a deploy label or a manager's state."""
    gpu_uuids: tuple[str, ...]
    """As its agent lists them."""
    config_setters: Mapping[str, str]
    """For each label that a rollout can set, the field manager that wrote it last."""
    boot_id: str
    wants_repair: bool
    """A request for its reboot stands."""

    @classmethod
    def of(cls, node: Json) -> Self:
        metadata = node["metadata"]
        given, writes = mapping(metadata, "labels"), label_writes_in(listed(metadata, "managedFields"))
        labels = dict(zip(map(sys.intern, given), map(sys.intern, given.values()), strict=True))
        conditions = {
            each["type"]: Condition.of(each)
            for each in listed(node, "status", "conditions")
            if dig(each, "type") in ("Ready", *OWN_CONDITIONS)
        }
        others = (
            each
            for each in listed(node, "status", "conditions")
            if str(dig(each, "type")) not in ("Ready", REPAIR_CONDITION, *OWN_CONDITIONS)
        )
        ready, taints = conditions.pop("Ready", None), listed(node, "spec", "taints")
        allocatable = dig(node, "status", "allocatable")
        return cls(
            metadata["name"],
            str(metadata.get("resourceVersion", "")),
            {key: labels[key] for key in _nvidias(tuple(labels))},
            conditions,
            str(metadata.get("uid", "")),
            labels,
            {
                sys.intern(key): str(value)
                for key, value in mapping(metadata, "annotations").items()
                if str(key).startswith(_KEPT_ANNOTATIONS) and key not in _LARGE_ANNOTATIONS
            },
            moment(metadata, "creationTimestamp"),
            ready,
            dig(node, "spec", "unschedulable") is True,
            next((moment(each, "timeAdded") for each in taints if dig(each, "key") == CORDON), None),
            tuple(map(Taint.of, taints)),
            _gpu_resources(dig(node, "status", "capacity")),
            None if allocatable is None else _gpu_resources(allocatable),
            tuple(taints),
            tuple(sorted(cordon_owners(listed(metadata, "managedFields")))),
            writes.by_nvidias_programs,
            _system(node.get("status")),
            tuple(filter(None, map(Alarm.of, others))),
            bool(metadata.get("deletionTimestamp")),
            writes.asked_at,
            writes.switched_at,
            gpu_uuids=uuids_in(mapping(metadata, "annotations").get(INVENTORY_ANNOTATION)),
            boot_id=str(dig(node, "status", "nodeInfo", "bootID") or ""),
            wants_repair=any(
                dig(each, "type") == REPAIR_CONDITION for each in listed(node, "status", "conditions")
            ),
            config_setters=writes.config_setters,
        )

    @property
    def is_ready(self) -> bool:
        """True too where the input does not say."""
        return self.ready is None or self.ready.status == "True"

    def is_silent(self, condition: Condition, now: datetime) -> bool:
        """Its agent has missed three heartbeats. The time is the kubelet's, whose clock is the agent's."""
        own_time = self.ready.heartbeat if self.ready and self.is_ready else None
        return condition.heartbeat is not None and (own_time or now) - condition.heartbeat > SILENT_AFTER

    @property
    def has_failed(self) -> bool:
        return (health := self.conditions.get(HEALTHY_CONDITION)) is not None and health.status == "False"

    @property
    def started(self) -> datetime | None:
        """When it joined, or last went down or came up."""
        return max(filter(None, (self.created, self.ready.since if self.ready else None)), default=None)

    @property
    def is_upgrading(self) -> bool:
        return self.labels.get(UPGRADE_STATE) in STATES_UNDER_WAY

    @property
    def cordoned_for_upgrade_at(self) -> datetime | None:
        """A cordon from before the upgrade says nothing of how long that has taken."""
        return None if self.annotations.get(WAS_CORDONED_ANNOTATION) == "true" else self.cordoned_at

    @property
    def driver_version(self) -> str:
        return self.labels.get(_DRIVER_VERSION) or ".".join(
            filter(None, map(self.labels.get, _OLD_DRIVER_VERSION))
        )

    @property
    def has_pause(self) -> bool:
        return any("paused" in value for value in self.labels.values())

    @property
    def is_labelled_with_gpu(self) -> bool:
        return self.labels.get(GPU_PRESENT, "true" if GPU_PRODUCT in self.labels else "") == "true"

    @property
    def is_managed(self) -> bool:
        """By the GPU Operator, as far as labels show."""
        return any(map(is_deploy_key, self.labels))

    @property
    def starting_labels(self) -> list[str]:
        """The deploy labels that would start an operand. The switch for all operands starts none."""
        return sorted(
            key
            for key, value in self.labels.items()
            if is_deploy_key(key) and key != ALL_OPERANDS and value != "false"
        )

    @property
    def has_gpu_on_bus(self) -> bool:
        return any(
            "10de" in key and value == "true" and _NFD_GPU.fullmatch(key)
            for key, value in self.all_labels.items()
        )

    @property
    def has_startup_taint(self) -> bool:
        return any(taint.key == STARTUP_TAINT for taint in self.taints)

    @property
    def is_gpu_node(self) -> bool:
        has_capacity = any(count and is_gpu_resource(name) for name, count in self.capacity.items())
        return bool(self.labels or self.conditions or has_capacity or self.has_gpu_on_bus)

    @property
    def should_have_gpus(self) -> bool:
        """Also where only its cloud says so."""
        return self.is_gpu_node or has_gpus_by_cloud(self.all_labels)


def _system(status: Any) -> System:
    keys = ("kernelVersion", "osImage", "containerRuntimeVersion", "kubeletVersion")
    kernel, os_image, runtime, kubelet = (str(dig(status, "nodeInfo", key) or "") for key in keys)
    handlers = tuple(str(dig(each, "name") or "") for each in listed(status, "runtimeHandlers"))
    return _shared_system(kernel, os_image, runtime, kubelet, handlers)


_shared_system = lru_cache(maxsize=256)(System)


@lru_cache(maxsize=256)
def _nvidias(keys: tuple[str, ...]) -> list[str]:
    """Most nodes have the same keys."""
    return [key for key in keys if key.startswith(NVIDIA_PREFIX)]


def _gpu_resources(resources: Any) -> dict[str, int]:
    return {
        sys.intern(str(name)): device_count(quantity)
        for name, quantity in mapping(resources).items()
        if may_be_gpu_resource(str(name))
    }


def node_path(name: str) -> str:
    return f"{NODES}/{quote(name, safe='')}"
