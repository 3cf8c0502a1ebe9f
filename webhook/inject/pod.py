"""The parts of a pod that the injections read. It is never encoded again, so unknown fields are safe."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from webhook.findings import pointer
from webhook.inject.quantity import Quantity
from webhook.review import Object

T = TypeVar("T")

_SHELLS = ("sh", "bash")
_PLAIN_WORDS = re.compile(r"[\w ./=,-]+")


class _Part(Struct, frozen=True, rename="camel"):
    pass


class Named(_Part, frozen=True):
    name: str = ""


class Variable(Named, frozen=True):
    value: str = ""


class Mount(Named, frozen=True):
    mount_path: str = ""


class HostPath(_Part, frozen=True):
    path: str = ""


class Volume(Named, frozen=True):
    host_path: HostPath | None = None


class Resources(_Part, frozen=True):
    requests: dict[str, Quantity] = {}
    limits: dict[str, Quantity] = {}
    claims: tuple[Named, ...] = ()


class ClaimSource(_Part, frozen=True):
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""


class PodClaim(ClaimSource, frozen=True):
    name: str = ""
    source: ClaimSource | None = None
    """Where Kubernetes 1.30 has the two names."""


class Security(_Part, frozen=True):
    privileged: bool = False
    run_as_user: int | None = None
    run_as_non_root: bool | None = None
    se_linux_options: dict[str, Any] | None = None
    seccomp_profile: dict[str, Any] | None = None


class Container(Named, frozen=True):
    image: str = ""
    image_pull_policy: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    env: tuple[Variable, ...] = ()
    volume_mounts: tuple[Mount, ...] = ()
    resources: Resources = Resources()
    security_context: Security | None = None
    startup_probe: dict[str, Any] = {}
    liveness_probe: dict[str, Any] = {}
    readiness_probe: dict[str, Any] = {}
    lifecycle: dict[str, Any] = {}

    @property
    def security(self) -> Security:
        return self.security_context or Security()

    @property
    def script(self) -> str | None:
        """What a `sh -c` container runs."""
        match (*self.command, *self.args):
            case (shell, "-c", script) if self.command and shell.rpartition("/")[2] in _SHELLS:
                return script.strip()
        return None

    @property
    def runs(self) -> tuple[str, ...]:
        """The program's name and its arguments. Empty for the image's entrypoint, or a script with logic."""
        words = [*self.command, *self.args] if self.command else []
        if (script := self.script) is not None:
            words = script.removeprefix("exec ").split() if _PLAIN_WORDS.fullmatch(script) else []
        return (words[0].rpartition("/")[2], *words[1:]) if words else ()

    def variable(self, name: str) -> str | None:
        """Of two with one name the kubelet uses the last."""
        return next((each.value for each in reversed(self.env) if each.name == name), None)

    def volume_at(self, path: str) -> str | None:
        wanted = PurePosixPath(path)
        return next(
            (each.name for each in self.volume_mounts if PurePosixPath(each.mount_path) == wanted), None
        )

    def validates(self, component: str) -> bool:
        return self.runs == ("nvidia-validator",) and self.variable("COMPONENT") == component


class Term(_Part, frozen=True):
    match_expressions: tuple[dict[str, Any], ...] = ()
    match_fields: tuple[dict[str, Any], ...] = ()


class NodeSelector(_Part, frozen=True):
    node_selector_terms: tuple[Term, ...] = ()


class NodeAffinity(_Part, frozen=True):
    required_during_scheduling_ignored_during_execution: NodeSelector | None = None
    preferred_during_scheduling_ignored_during_execution: tuple[dict[str, Any], ...] = ()


class Affinity(_Part, frozen=True):
    node_affinity: NodeAffinity | None = None


class Spec(_Part, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    volumes: tuple[Volume, ...] = ()
    image_pull_secrets: tuple[Named, ...] = ()
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity | None = None
    os: Named = Named()
    resources: Resources = Resources()
    security_context: Security = Security()
    automount_service_account_token: bool = True
    resource_claims: tuple[PodClaim, ...] = ()
    scheduler_name: str = ""
    host_network: bool = False
    dns_policy: str = "ClusterFirst"

    @property
    def resolves_services(self) -> bool:
        return self.dns_policy == "ClusterFirstWithHostNet" or (
            self.dns_policy in ("ClusterFirst", "") and not self.host_network
        )

    @property
    def all_containers(self) -> tuple[Container, ...]:
        return (*self.containers, *self.init_containers)

    def located(self) -> Iterator[tuple[str, Container]]:
        """Each container with its patch path, init containers first."""
        for key, containers in (("initContainers", self.init_containers), ("containers", self.containers)):
            for index, container in enumerate(containers):
                yield pointer("spec", key, index), container


class OwnerReference(Named, frozen=True):
    api_version: str = ""
    kind: str = ""
    uid: str = ""
    controller: bool = False


class Pod(Struct, frozen=True):
    namespace: str
    labels: dict[str, str]
    annotations: dict[str, str]
    spec: Spec
    job: OwnerReference | None

    @classmethod
    def of(cls, namespace: str, pod: Object) -> "Pod":
        """Raises `msgspec.ValidationError` for a field of the wrong type."""
        annotations = _decode(pod.metadata.annotations, dict[str, str])
        owners = msgspec.convert(
            _without_nulls(msgspec.json.decode(pod.metadata.owner_references)) or [], list[OwnerReference]
        )
        job = next(
            (
                each
                for each in owners
                if each.controller and (each.api_version, each.kind) == ("batch/v1", "Job")
            ),
            None,
        )
        return cls(namespace, pod.metadata.labels or {}, annotations, _decode(pod.spec, Spec), job)


def _decode(raw: msgspec.Raw, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError:
        # To Kubernetes a null is an absent field. It is rare, so the usual pod is decoded only once.
        return msgspec.convert(_without_nulls(msgspec.json.decode(raw)) or {}, kind)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value
