"""The vGPU device manager validates for itself, as it pauses the validator that it would wait for."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpuconfig.rules import Injection
from kubeio.logs import shown
from kubeio.objects import Json, dig, listed
from webhook.findings import Finding, PatchOperation
from webhook.inject.patches import NODE_NAME, append, put, replace_entries, set_security, unused_name
from webhook.inject.pod import Container, Spec
from webhook.inject.rules import injected, skipped

COMPONENT = "vgpu-manager"

_VALIDATIONS = "/run/nvidia/validations"
_TOKEN = "/var/run/secrets/kubernetes.io/serviceaccount"
_READY = rf"\[ -f {_VALIDATIONS}/(host-)?vgpu-manager-ready \]"
# The whole script must be the loop: whatever else it did would be lost.
_WAITING_LOOP = re.compile(rf"until {_READY}( \|\| {_READY})?; do;? (echo [^;&|<>$`]*; )?sleep \d+s?; done")
_VARIABLE_NAME = re.compile(r"(?!\.$|\.\.)[A-Za-z_.-][A-Za-z0-9_.-]*")

_FIXED_VARIABLES: tuple[dict[str, Any], ...] = (
    {"name": "COMPONENT", "value": COMPONENT},
    {"name": "WITH_WAIT", "value": "true"},
    NODE_NAME,
    # Without it a node with no workload label passes unchecked.
    {"name": "DEFAULT_GPU_WORKLOAD_CONFIG", "value": "vm-vgpu"},
)


@dataclass(frozen=True)
class _Root:
    """A folder of the host that the validator changes root to."""

    path: str
    """Where the validator looks for it."""
    volume: str
    managers_path: str
    default: Mapping[str, str]


_ROOTS = (
    _Root("/host", "host-root", "/host", {"path": "/"}),
    _Root(
        "/run/nvidia/driver",
        "driver-install-dir",
        "/driver-root",
        {"path": "/run/nvidia/driver", "type": "DirectoryOrCreate"},
    ),
)


def extra_variables(configured: Mapping[str, str], policy_spec: Json | None) -> dict[str, str]:
    """ClusterPolicy's come first and keep their order, since a value may refer to an earlier variable."""
    fixed = {variable["name"] for variable in _FIXED_VARIABLES}
    variables = dict([*_policys_variables(policy_spec), *sorted(configured.items())])
    return {name: value for name, value in variables.items() if name not in fixed}


def _policys_variables(policy_spec: Json | None) -> Iterator[tuple[str, str]]:
    for entry in listed(policy_spec, "validator", "vgpuManager", "env"):
        name, value = dig(entry, "name"), dig(entry, "value") or ""
        # A name that the API server refuses would keep the manager's pod from being created.
        if isinstance(name, str) and isinstance(value, str) and _VARIABLE_NAME.fullmatch(name):
            yield name, value


def inject_vgpu_validator(
    spec: Spec, configured: Mapping[str, str], policy_spec: Callable[[], Json] = dict
) -> Iterator[Finding]:
    loops = [(index, each) for index, each in enumerate(spec.init_containers) if _is_waiting_loop(each)]
    manager = next(filter(_is_manager, spec.containers), None)
    if len(loops) != 1 or manager is None or any(each.validates(COMPONENT) for each in spec.all_containers):
        return
    index, loop = loops[0]
    if lacking := _what_it_lacks(spec, loop):
        yield skipped(Injection.VGPU_VALIDATOR, f"{shown(loop.name)} lacks {lacking}")
        return
    path = f"/spec/initContainers/{index}"
    variables = extra_variables(configured, policy_spec())
    extras = [{"name": name, "value": value} for name, value in variables.items()]
    patch = [
        *([put(f"{path}/command", ["sh", "-c"])] if len(loop.args) != 1 else []),
        put(f"{path}/args", ["nvidia-validator"]),
        *replace_entries(
            f"{path}/env", [each.name for each in loop.env], "name", [*_FIXED_VARIABLES, *extras]
        ),
        *set_security(path, loop, _security(spec, loop)),
        *_mount_roots(spec, path, loop, manager),
    ]
    message = f"{shown(loop.name)} runs nvidia-validator in place of its waiting loop"
    yield injected(Injection.VGPU_VALIDATOR, message, patch)


def _is_waiting_loop(container: Container) -> bool:
    commands = (" ".join(each.split()) for each in re.split("[;\n]", container.script or ""))
    script = "; ".join(filter(None, commands))
    return _WAITING_LOOP.fullmatch(script) is not None


def _is_manager(container: Container) -> bool:
    """Another pod with the same loop may run it from an image that has no validator."""
    return container.variable("DEFAULT_VGPU_CONFIG") is not None or "vgpu-device-manager" in container.image


def _what_it_lacks(spec: Spec, loop: Container) -> str | None:
    if not loop.security.privileged:
        return "the privilege that the validator needs"
    if not spec.automount_service_account_token and not loop.volume_at(_TOKEN):
        return "the token with which the validator reads its node"
    return None


def _security(spec: Spec, loop: Container) -> dict[str, Any]:
    own, pods = loop.security, spec.security_context
    fields: dict[str, Any] = {}
    if own.run_as_user != 0:
        fields["runAsUser"] = 0
    if pods.run_as_non_root if own.run_as_non_root is None else own.run_as_non_root:
        fields["runAsNonRoot"] = False
    # A container's options replace the pod's as a whole.
    fields["seLinuxOptions"] = {**(own.se_linux_options or pods.se_linux_options or {}), "level": "s0"}
    return fields


def _mount_roots(spec: Spec, path: str, loop: Container, manager: Container) -> list[PatchOperation]:
    host_paths = {each.name: each.host_path.path for each in spec.volumes if each.host_path}
    volumes: list[dict[str, Any]] = []
    mounts: list[dict[str, Any]] = []
    for root in _ROOTS:
        candidates = (
            manager.volume_at(root.managers_path),
            manager.volume_at(root.path),
            root.volume,
            *(name for name, folder in host_paths.items() if folder == root.default["path"]),
        )
        name = next((each for each in candidates if each in host_paths), None)
        if name is None:
            name = unused_name(root.volume, {each.name for each in spec.volumes})
            volumes.append({"name": name, "hostPath": dict(root.default)})
        mounts.append(
            {"name": name, "mountPath": root.path, "readOnly": True, "mountPropagation": "HostToContainer"}
        )
    mounted = [each.mount_path.rstrip("/") for each in loop.volume_mounts]
    return [
        *replace_entries(f"{path}/volumeMounts", mounted, "mountPath", mounts),
        *append("/spec/volumes", spec.volumes, volumes),
    ]
