"""A first init container that keeps a user's GPU pod from starting on a node known to be broken."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from gpuconfig.outcomes import Outcome
from gpuconfig.rules import Injection
from gpuconfig.settings.injection import PREFLIGHT_CONTAINER, InjectionSettings
from gpulabels.preflight import FAILURE_WAIT_VARIABLE, FOREVER, WAIT_ANNOTATION, is_wait
from kubeio.logs import shown
from webhook.findings import Finding
from webhook.inject.affinity import prefer_sound_nodes, without_our_requirement
from webhook.inject.bounds import Bounds
from webhook.inject.claims import UnresolvedError, claiming_container
from webhook.inject.facts import NO_FACTS, Facts
from webhook.inject.gpus import gpu_container, is_hamis
from webhook.inject.patches import NODE_NAME, from_field, put, unused_name
from webhook.inject.pod import Container, Pod, Resources, Spec
from webhook.inject.preflight_wait import failure_wait
from webhook.inject.quantity import MIB, Quantity, amount
from webhook.inject.rules import injected, skipped
from webhook.inject.takeover import AGENT, SUBCOMMAND_OF

# A namespace opts in with this label, and a pod opts out with this annotation.
PREFLIGHT_KEY = "gpuwarden.dev/preflight"
OPTED_IN = "enabled"
OPTED_OUT = ("disabled", "false")
AGENT_URL = "GPUWARDEN_AGENT_URL"
SERVICE_HOST = re.compile(r"(?P<name>[a-z0-9-]+)\.(?P<namespace>[a-z0-9-]+)\.svc(\..*)?")

_COMMAND = (AGENT, SUBCOMMAND_OF[Injection.PREFLIGHT])
# Left out, ephemeral storage would get a LimitRange's default, which may be more than the pod asked for.
_COPIED = ("cpu", "memory", "ephemeral-storage")
_LEAST_MEMORY_MIB = 32
_MILLI = Decimal("0.001")
# With these the agent can tell whether this pod holds the GPU that failed.
_POD = (from_field("POD_NAME", "metadata.name"), from_field("POD_NAMESPACE", "metadata.namespace"))


def inject_preflight(
    pod: Pod, settings: InjectionSettings, bounds: Bounds, facts: Facts = NO_FACTS
) -> Iterator[Finding]:
    spec = pod.spec
    if pod.annotations.get(PREFLIGHT_KEY) in OPTED_OUT:
        return
    if has_preflight(spec):
        yield from _renew_affinity(pod, settings)
        return
    try:
        source = gpu_container(spec, settings.gpu_resources) or claiming_container(pod, facts.finder())
    except UnresolvedError as error:
        yield skipped(Injection.PREFLIGHT, f"cannot tell whether the pod claims a GPU: {error}")
        return
    if source is None:
        return
    if obstacle := _obstacle(spec, source, bounds):
        yield skipped(Injection.PREFLIGHT, obstacle)
        return
    name = unused_name(PREFLIGHT_CONTAINER, {container.name for container in spec.all_containers})
    url = (
        settings.agent_url
        if spec.resolves_services
        else _by_address(settings.agent_url, facts.agent_address())
    )
    wait = {"name": FAILURE_WAIT_VARIABLE, "value": failure_wait(pod, name, settings, facts)}
    container = {
        "name": name,
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": list(_COMMAND),
        "env": [{"name": AGENT_URL, "value": url or settings.agent_url}, NODE_NAME, *_POD, wait],
        "resources": _resources(spec, source, bounds),
        "securityContext": _security(spec),
    }
    patch = [
        put("/spec/initContainers/0", container)
        if spec.init_containers
        else put("/spec/initContainers", [container])
    ]
    patch += prefer_sound_nodes(pod) if settings.avoid_failed_nodes else ()
    message = (
        f"{shown(name)} runs first, from {settings.image}, in a namespace labelled {PREFLIGHT_KEY}={OPTED_IN}"
    )
    yield injected(Injection.PREFLIGHT, message, patch)
    if not url:
        problem = (
            "the pod cannot resolve the agents' Service, whose address is not known: its check will pass"
        )
        yield Finding(Injection.PREFLIGHT, Outcome.WARNED, problem)
    if not is_wait(asked := pod.annotations.get(WAIT_ANNOTATION, FOREVER).strip()):
        problem = f'{WAIT_ANNOTATION} is {shown(asked)}, and is ignored: give seconds, or "{FOREVER}"'
        yield Finding(Injection.PREFLIGHT, Outcome.WARNED, problem)


def _by_address(url: str, address: str) -> str:
    """Empty if the address is not known."""
    parts, host = urlsplit(url), f"[{address}]" if ":" in address else address
    if not parts.hostname or not SERVICE_HOST.fullmatch(parts.hostname):
        return url
    return address and url.replace(parts.hostname, host, 1)


def has_preflight(spec: Spec) -> bool:
    return any(container.runs[:2] == _COMMAND for container in spec.init_containers)


def _renew_affinity(pod: Pod, settings: InjectionSettings) -> Iterator[Finding]:
    """A pod that brings our container along is a copy, as from a backup or `kubectl debug`."""
    is_copy = any(container.name.startswith(PREFLIGHT_CONTAINER) for container in pod.spec.init_containers)
    if is_copy and (patch := list(without_our_requirement(pod))):
        patch += prefer_sound_nodes(pod) if settings.avoid_failed_nodes else ()
        yield injected(Injection.PREFLIGHT, "the node affinity of this copy is brought up to date", patch)


def _resources(spec: Spec, source: Container, bounds: Bounds) -> dict[str, dict[str, Quantity]]:
    """A first init container adds nothing to the pod's totals while it asks for no more than another does."""
    is_lowered = _would_be_pinned(spec, source) or (bounds.are_known and _may_be_lowered(source, bounds))
    resources = {}
    for side, asked in (("requests", source.resources.requests), ("limits", source.resources.limits)):
        if copied := {name: asked[name] for name in _COPIED if name in asked}:
            if is_lowered and _is_whole(cpu := amount(copied.get("cpu", 0))):
                copied["cpu"] = f"{_lowered(cpu) * 1000:.0f}m"
            resources[side] = copied
    return resources


def _is_whole(cpu: Decimal) -> bool:
    return 0 < cpu == cpu.to_integral_value()


def _lowered(cpu: Decimal) -> Decimal:
    return cpu - _MILLI if _is_whole(cpu) else cpu


def _may_be_lowered(source: Container, bounds: Bounds) -> bool:
    limit = source.resources.limits.get("cpu", 0)
    request = source.resources.requests.get("cpu", limit)
    return bounds.allow_cpu(_lowered(amount(request)), _lowered(amount(limit)))


def _would_be_pinned(spec: Spec, source: Container) -> bool:
    """The kubelet pins whole CPUs, and only in Guaranteed pods."""
    if spec.resources.requests or spec.resources.limits:
        deciding = [spec.resources, source.resources]
    else:
        deciding = [container.resources for container in spec.all_containers]
    return all(map(_is_guaranteed, deciding)) and _is_whole(amount(source.resources.limits["cpu"]))


def _is_guaranteed(resources: Resources) -> bool:
    requests, limits = resources.requests, resources.limits
    return all(
        name in limits and 0 < amount(limits[name]) == amount(requests.get(name, limits[name]))
        for name in ("cpu", "memory")
    )


def _obstacle(spec: Spec, source: Container, bounds: Bounds) -> str | None:
    if is_hamis(spec):
        return "HAMi can miscount the GPUs of a pod that has an init container without one"
    limit = source.resources.limits.get("memory") or spec.resources.limits.get("memory") or 0
    if 0 < amount(limit) < _LEAST_MEMORY_MIB * MIB:
        return (
            f"{shown(source.name)} has a memory limit of {limit}, and the check needs {_LEAST_MEMORY_MIB}Mi"
        )
    if _would_be_pinned(spec, source) and not _may_be_lowered(source, bounds):
        return f"{shown(source.name)} asks for a LimitRange's minimum of CPU, and the check must ask for less"
    # Zero of it is no way out: a kubelet that restarts checks the device whatever the number.
    if given := sorted(bounds.imposed.difference(_COPIED)):
        return f"a LimitRange would make the check ask for {given[0]}"
    return None


def _security(spec: Spec) -> dict[str, Any]:
    pods = spec.security_context
    security: dict[str, Any] = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
    }
    if pods.run_as_user != 0:
        security["runAsNonRoot"] = True
    elif pods.run_as_non_root:  # The kubelet refuses the pair, unless a container overrides one.
        security["runAsNonRoot"] = False
    # A pod without any profile fails `restricted` already, and may run under a policy that forbids one.
    if pods.seccomp_profile or any(container.security.seccomp_profile for container in spec.all_containers):
        security["seccompProfile"] = {"type": "RuntimeDefault"}
    return security
