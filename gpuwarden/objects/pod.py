"""A pod, cut down to what the checks read. A fleet has tens of thousands, so each is small."""

import sys
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

import msgspec

from gpuconfig.gpu_pods import Allocator, allocator_of
from gpuconfig.settings.injection import PREFLIGHT_CONTAINER
from gpuconfig.writers import PAUSE_OF, WriterTable
from gpulabels.agent import HEALTHY_LABEL
from gpulabels.keys import DEPLOY_PREFIX, Labels
from gpulabels.managers import Pause
from gpuwarden.objects.failed_pod import start_failure_of
from gpuwarden.objects.pod_spec import PodSettings, Shape, shape_of
from gpuwarden.objects.pod_status import Symptom, Trouble, pull_failures_of, ready_since_of, trouble_of
from gpuwarden.objects.roles import Role, role_of
from kubeio.objects import Json, controller_of, dig, listed, mapping, moment

AGENT_SELECTOR = "app.kubernetes.io/name=gpuwarden,app.kubernetes.io/component=agent"
DRIVER_MANAGER = "k8s-driver-manager"
MPS_CAPABLE = "nvidia.com/mps.capable"
DOMAIN_LABEL = "resource.nvidia.com/computeDomain"
_AWAITED_FILE = "/vgpu-manager-ready"
REQUIRED_TERMS = (
    "affinity",
    "nodeAffinity",
    "requiredDuringSchedulingIgnoredDuringExecution",
    "nodeSelectorTerms",
)


class OperandPod(msgspec.Struct, frozen=True, gc=False):
    """Any pod of a namespace that holds operands, or that asks for preflight.

    A struct is quicker to make and to copy than a frozen dataclass.
    """

    name: str
    phase: str
    operand: str | None
    """By the deploy label that it selects."""
    pause: Pause | None
    """The pause that a manager in this pod lays."""
    driver_manager_done: bool
    awaits_validator: bool
    """It has not got past a loop that waits for the sandbox validator's file."""
    namespace: str = ""
    node: str = ""
    """Where it runs, or where its DaemonSet means it to."""
    created: datetime | None = None
    trouble: Trouble | None = None
    is_terminating: bool = False
    is_initialised: bool = True
    is_mps_daemon: bool = False
    has_controller: bool = False
    shape: Shape | None = None
    pull_failures: tuple[tuple[str, str], ...] = ()
    """Each container that cannot pull its image, and the reason."""
    ready_since: datetime | None = None
    role: Role | None = None
    """Of a part of the GPU stack that is no operand."""
    domain: str = ""
    """The UID of an IMEX daemon's ComputeDomain."""
    is_sketch: bool = False
    """Only its row of a table was read: see `sources/pod_sketches.py`."""

    @classmethod
    def of(cls, pod: Json, writers: WriterTable) -> Self:
        metadata, spec = mapping(pod, "metadata"), mapping(pod, "spec")
        writer = writers.of_account(str(spec.get("serviceAccountName")))
        inits = listed(spec, "initContainers")
        unfinished = [each for each in inits if not _has_completed(pod, dig(each, "name"))]
        has_driver_manager = any(dig(each, "name") == DRIVER_MANAGER for each in inits)
        name, operand = str(metadata.get("name")), operand_of(spec)
        return cls(
            name,
            sys.intern(str(dig(pod, "status", "phase") or "Pending")),
            operand,
            Pause.DRIVER if has_driver_manager else PAUSE_OF.get(writer) if writer else None,
            _has_completed(pod, DRIVER_MANAGER),
            any(_AWAITED_FILE in str([dig(each, "command"), dig(each, "args")]) for each in unfinished),
            sys.intern(str(metadata.get("namespace") or "")),
            sys.intern(node_of(spec)),
            moment(metadata, "creationTimestamp"),
            trouble_of(pod),
            bool(metadata.get("deletionTimestamp")),
            not unfinished,
            MPS_CAPABLE in mapping(spec, "nodeSelector"),
            controller_of(pod) is not None,
            shape_of(pod),
            pull_failures_of(pod),
            ready_since_of(pod),
            None if operand else role_of(name, spec),
            str(dig(metadata, "labels", DOMAIN_LABEL) or ""),
        )

    def as_sketch_of(self, name: str, node: str) -> Self:
        return msgspec.structs.replace(
            self, name=name, node=sys.intern(node), created=None, ready_since=None, is_sketch=True
        )

    @property
    def part(self) -> str | None:
        """Its name in a node's chain of operands. None for a pod that is no part of the GPU stack."""
        return Role.MPS_DAEMON if self.is_mps_daemon and self.operand else self.operand or self.role

    @property
    def settings(self) -> PodSettings:
        return self.shape.settings if self.shape else PodSettings()

    @property
    def is_ready(self) -> bool:
        return self.phase == "Running" and self.is_initialised and self.trouble is None

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


@dataclass(frozen=True, slots=True)
class Workload:
    """A pod of any namespace that runs on a node."""

    namespace: str
    name: str
    node: str
    labels: Labels
    allocator: Allocator | None
    """Of its GPUs, if it has any."""
    is_daemon: bool
    requires_health: bool
    """It has a required affinity that its node stops meeting once `gpuwarden.dev/healthy` is `false`."""
    in_preflight_since: datetime | None
    created: datetime | None = None
    runtime_class: str = ""
    is_crashing: bool = False
    start_failure: str = ""
    """What the runtime said, if it cannot give a container its GPUs."""
    is_admitted: bool = True
    """By its kubelet."""
    unstarted_since: datetime | None = None
    """Its kubelet has yet to set it up."""

    @classmethod
    def of(cls, pod: Json) -> Self | None:
        """None for a pod that has ended."""
        if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
            return None
        metadata, spec = mapping(pod, "metadata"), mapping(pod, "spec")
        terms, trouble = listed(spec, *REQUIRED_TERMS), trouble_of(pod)
        return cls(
            str(metadata.get("namespace") or "default"),
            str(metadata.get("name")),
            str(spec.get("nodeName") or ""),
            mapping(metadata, "labels"),
            allocator_of(pod),
            any(dig(owner, "kind") in ("DaemonSet", "Node") for owner in listed(metadata, "ownerReferences")),
            mapping(spec, "nodeSelector").get(HEALTHY_LABEL, "false") != "false"
            or (bool(terms) and all(map(_excludes_failed_nodes, terms))),
            _in_preflight_since(pod),
            moment(metadata, "creationTimestamp"),
            sys.intern(str(spec.get("runtimeClassName") or "")),
            trouble is not None and trouble.symptom is Symptom.CRASH_LOOP,
            start_failure_of(pod),
            bool(dig(pod, "status", "startTime")) or dig(pod, "status", "phase") == "Running",
            trouble.since if trouble and trouble.reason in ("ContainerCreating", "PodInitializing") else None,
        )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def operand_of(spec: Any) -> str | None:
    keys = (key for key in map(str, mapping(spec, "nodeSelector")) if key.startswith(DEPLOY_PREFIX))
    return next((sys.intern(key.removeprefix(DEPLOY_PREFIX)) for key in keys), None)


def node_of(spec: Any) -> str:
    if name := dig(spec, "nodeName"):
        return str(name)
    fields = (each for term in listed(spec, *REQUIRED_TERMS) for each in listed(term, "matchFields"))
    return next(
        (str(name) for each in fields if dig(each, "operator") == "In" for name in listed(each, "values")), ""
    )


def _excludes_failed_nodes(term: Any) -> bool:
    return any(
        dig(each, "key") == HEALTHY_LABEL
        and dig(each, "operator") == ("NotIn" if "false" in listed(each, "values") else "In")
        for each in listed(term, "matchExpressions")
    )


def _in_preflight_since(pod: Json) -> datetime | None:
    statuses = listed(pod, "status", "initContainerStatuses")
    checks = (each for each in statuses if str(dig(each, "name")).startswith(PREFLIGHT_CONTAINER))
    return moment(next(checks, None), "state", "running", "startedAt")


def _has_completed(pod: Json, init_container: str) -> bool:
    exits = [
        dig(each, "state", "terminated", "exitCode")
        for each in listed(pod, "status", "initContainerStatuses")
        if dig(each, "name") == init_container
    ]
    # After a reboot a pod can be Running while its init containers run again.
    return exits == [0] if exits else dig(pod, "status", "phase") == "Running"
