"""Operand containers that run a command of `gpuwarden-agent` in place of NVIDIA's."""

from collections.abc import Iterator, Sequence

from gpuconfig.rules import Injection
from gpuconfig.settings.injection import InjectionSettings
from kubeio.logs import shown
from webhook.findings import Finding, PatchOperation
from webhook.inject.patches import put, remove, set_security
from webhook.inject.pod import Container, Spec
from webhook.inject.quantity import MIB, amount
from webhook.inject.rules import injected, skipped

AGENT = "gpuwarden-agent"
SUBCOMMAND_OF = {
    Injection.PLUGIN_VALIDATOR: "validate",
    Injection.CONFIG_SYNC: "config-sync",
    Injection.PREFLIGHT: "preflight",
}

# Those of `config-manager`, all of which `config-sync` takes.
SHARED_FLAGS = frozenset(
    {
        "--config-file-dst",
        "--config-file-srcdir",
        "--default-config",
        "--fallback-strategies",
        "--kubeconfig",
        "--node-label",
        "--node-name",
        "--oneshot",
        "--process-to-signal",
        "--send-signal",
        "--signal",
    }
)
_LEAST_MEMORY_MIB = 48

Located = Sequence[tuple[str, Container]]


def inject_plugin_validator(spec: Spec, settings: InjectionSettings) -> Iterator[Finding]:
    found = [(path, container) for path, container in spec.located() if container.validates("plugin")]
    return _take_over(Injection.PLUGIN_VALIDATOR, found, spec, settings)


def inject_config_sync(spec: Spec, settings: InjectionSettings) -> Iterator[Finding]:
    found = [(path, each) for path, each in spec.located() if each.runs[:1] == ("config-manager",)]
    return _take_over(Injection.CONFIG_SYNC, found, spec, settings)


def _take_over(rule: Injection, found: Located, spec: Spec, settings: InjectionSettings) -> Iterator[Finding]:
    """All of the containers or none, so that a pod's config is never chosen by two programs."""
    if not found:
        return
    for _, container in found:
        if obstacle := _obstacle(spec, container):
            yield skipped(rule, f"{shown(container.name)} {obstacle}")
            return
    command = [AGENT, SUBCOMMAND_OF[rule]]
    patch = [operation for path, each in found for operation in _replace(path, each, command, spec, settings)]
    names = " and ".join(shown(container.name) for _, container in found)
    yield injected(rule, f"{' '.join(command)} runs in {names}, from {settings.image}", patch)


def _obstacle(spec: Spec, container: Container) -> str | None:
    for word in container.runs[1:]:
        if word.startswith("-") and word.partition("=")[0] not in SHARED_FLAGS:
            return f"has the unknown flag {shown(word.partition('=')[0])}"
    probes = (container.startup_probe, container.liveness_probe, container.readiness_probe)
    if any(probes) or container.lifecycle:
        return "has a probe or lifecycle hook that may need NVIDIA's image"
    limit = container.resources.limits.get("memory") or spec.resources.limits.get("memory") or 0
    if 0 < amount(limit) < _LEAST_MEMORY_MIB * MIB:
        return f"has a memory limit of {limit}, and {AGENT} needs {_LEAST_MEMORY_MIB}Mi"
    own, pods = container.security, spec.security_context
    non_root = pods.run_as_non_root if own.run_as_non_root is None else own.run_as_non_root
    if non_root and not _names_its_user(spec, container):
        return "runs as a user that only its image names"
    return None


def _names_its_user(spec: Spec, container: Container) -> bool:
    return container.security.run_as_user is not None or spec.security_context.run_as_user is not None


def _replace(
    path: str, container: Container, command: list[str], spec: Spec, settings: InjectionSettings
) -> Iterator[PatchOperation]:
    yield put(f"{path}/image", settings.image)
    if container.image_pull_policy != settings.image_pull_policy:
        yield put(f"{path}/imagePullPolicy", settings.image_pull_policy)
    yield put(f"{path}/command", command)
    if (flags := container.runs[1:]) != container.args:
        yield put(f"{path}/args", list(flags)) if flags else remove(f"{path}/args")
    if not _names_its_user(spec, container):  # NVIDIA's image runs as root, and ours does not.
        yield from set_security(path, container, {"runAsUser": 0})
