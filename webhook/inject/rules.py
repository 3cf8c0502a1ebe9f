"""The findings of the injections."""

from collections.abc import Iterable

from gpuconfig.outcomes import Outcome
from gpuconfig.rules import Injection
from webhook.findings import Finding, PatchOperation

# The vGPU validator runs from NVIDIA's image.
USES_OUR_IMAGE = frozenset(Injection) - {Injection.VGPU_VALIDATOR}


def injected(rule: Injection, message: str, patch: Iterable[PatchOperation]) -> Finding:
    return Finding(rule, Outcome.INJECTED, message, patch=tuple(patch))


def skipped(rule: str, reason: str) -> Finding:
    return Finding(rule, Outcome.WARNED, f"skipped: {reason}")
