"""One verdict from NVML's and the kernel log's. No I/O."""

from collections.abc import Sequence
from dataclasses import replace

from kubeio.logs import printable, shorten
from nodeagent.gpus.signals import GpuVerdict
from nodeagent.gpus.verdicts import Health, JudgedGpu, Located, summary

_SEPARATOR = ". Kernel log: "
# Leaves half of a condition's message to the kernel log.
_LONGEST_NVML_PART = 500


def combined(nvml: Health | None, logged: Sequence[Located], problem: str = "") -> Health | None:
    """None while there is no probe and no failure. `problem` says why the log cannot be read."""
    health, log = nvml, summary(logged, "")
    nvml_failed = nvml is not None and nvml.verdict is GpuVerdict.FAILED
    if log.verdict is GpuVerdict.FAILED:
        health = _extended(nvml, log.message) if nvml and nvml_failed else log
    elif logged and nvml and not nvml_failed:
        is_graver = log.verdict is GpuVerdict.NOT_READY and nvml.verdict is GpuVerdict.HEALTHY
        health = log if nvml.reason == "Healthy" or is_graver else _extended(nvml, log.message)
    return _extended(health, printable(problem)) if health and problem else health


def with_logged(gpus: Sequence[JudgedGpu], logged: Sequence[Located]) -> list[JudgedGpu]:
    return [
        JudgedGpu(
            each.gpu,
            [*each.findings, *(f for gpu, f in logged if gpu and gpu.pci_address == each.gpu.pci_address)],
        )
        for each in gpus
    ]


def _extended(health: Health, text: str) -> Health:
    return replace(health, message=shorten(health.message, _LONGEST_NVML_PART) + _SEPARATOR + text)
