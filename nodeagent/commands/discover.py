"""`gpuwarden-agent discover`: this machine's GPUs as a table, JSON or labels."""

import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import msgspec

from kubeio.commands import CommandError
from kubeio.logs import printable
from nodeagent.gpus.confidential import NOT_PROBED, KeyRisk
from nodeagent.gpus.diagnosis import DriverDiagnosis
from nodeagent.gpus.gfd import MigStrategy, gfd_labels, is_complete
from nodeagent.gpus.health import Judge
from nodeagent.gpus.host import read_host
from nodeagent.gpus.options import LIVE_LOG, probe_options, verdict_options
from nodeagent.gpus.probe import Prober
from nodeagent.gpus.readings import MIB, Gpu, Probe
from nodeagent.gpus.severity import GpuSeverity, Severities
from nodeagent.gpus.signals import GpuVerdict
from nodeagent.gpus.sysfs import bus_gpus, machine_name, vgpu_guest
from nodeagent.gpus.verdicts import Health, JudgedGpu
from nodeagent.xids.faults import Faults, XidLedger
from nodeagent.xids.reader import KernelLog
from nodeagent.xids.saved_log import UnknownLogError, read_saved
from nodeagent.xids.verdict import combined, with_logged

_UNKNOWN = "unknown"
_LOG_SECONDS = 10
_HEADER = ("GPU", "UUID", "NAME", "PCI", "MEMORY", "COMPUTE", "MIG", "FABRIC", "HEALTH")


@click.command(context_settings={"show_default": True})
@click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json", "labels"]),
    default="table",
    help="The format. Labels are key=value lines, as GPU Feature Discovery would write them.",
)
@probe_options
@verdict_options
def discover(
    output: str,
    mig_strategy: MigStrategy,
    driver_roots: tuple[str, ...],
    sysfs: Path,
    nvml_timeout: float,
    validations_dir: Path,
    kmsg: Path,
    severities: Mapping[str, GpuSeverity],
    trial: bool,
) -> None:
    """Describe this machine's GPUs and their health. Needs no cluster.

    Exits 0 whenever there is a report, even of a failed GPU, 1 when NVML cannot be used, and 2 when
    --kmsg names a file that is no kernel log. That file may hold what dmesg or journalctl -k printed.
    """
    if KeyRisk.read(sysfs, validations_dir).forbids_probe({}):
        raise CommandError(NOT_PROBED, 1)
    probe = Prober(driver_roots, nvml_timeout, validations_dir).probe()
    bus, chosen = bus_gpus(sysfs), Severities(severities, trial)
    judge, faults = Judge(severities=chosen, probes_once=True), Faults(chosen, XidLedger(1))
    if output == "labels" and probe.count is not None:
        for key, value in gfd_labels(
            probe, mig_strategy, bus, machine_name(sysfs), vgpu_guest(sysfs)
        ).items():
            click.echo(f"{key}={value}")
        if not is_complete(probe):
            message = judge.assess(probe, bus).message
            click.echo(printable(f"The labels may be incomplete: {message}"), err=True)
        return
    problem = ""
    if kmsg == LIVE_LOG or (os.access(kmsg, os.F_OK) and kmsg.is_char_device()):
        problem = _read_log(kmsg, faults)
        faults.see_gpus(probe.gpus, 0)
    else:
        _read_file(kmsg, faults)
    health = judge.assess(probe, bus, diagnosis=DriverDiagnosis(read_host(sysfs), faults.clues.at(0)))
    logged = faults.findings(judge.known)
    health, gpus = combined(health, logged, problem) or health, with_logged(judge.gpus, logged)
    if probe.count is None:
        has_failed = health.verdict is GpuVerdict.FAILED
        raise CommandError(f"the node has failed: {health.message}" if has_failed else health.message, 1)
    if output == "json":
        click.echo(json.dumps(_document(probe, health, gpus), indent=2))
    else:
        click.echo("\n".join(_table(probe, health, gpus)))


def _read_log(path: Path, faults: Faults) -> str:
    """Returns why it could not be read, if so."""
    log, more, deadline = KernelLog(path), True, time.monotonic() + _LOG_SECONDS
    while more and time.monotonic() < deadline:
        records, more = log.read()
        faults.see_backlog(records, 0, time.monotonic(), is_all=not more)
    log.close()
    return f"the end of {path} was not reached within {_LOG_SECONDS} s" if more else log.problem


def _read_file(path: Path, faults: Faults) -> None:
    """It may be of another day or machine, so neither its age nor the present GPUs excuse an Xid."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for record in read_saved(file):
                faults.see([record], 0)
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}", 2) from error
    except UnknownLogError as error:
        raise CommandError(f"cannot read {path}: {error}", 2) from error


def _dotted(version: tuple[int, int] | None) -> str | None:
    return f"{version[0]}.{version[1]}" if version else None


def _document(probe: Probe, health: Health, gpus: Sequence[JudgedGpu]) -> dict[str, object]:
    return {
        "version": 1,
        "driverVersion": probe.driver_version,
        "cudaVersion": _dotted(probe.cuda_version),
        "health": msgspec.to_builtins(health),
        "gpus": [
            {
                **msgspec.to_builtins(each.gpu),
                "computeCapability": _dotted(each.gpu.compute_capability),
                "health": msgspec.to_builtins(each.health),
            }
            for each in gpus
        ],
    }


def _table(probe: Probe, health: Health, gpus: Sequence[JudgedGpu]) -> list[str]:
    """Plain columns that are never wrapped or cut, so that a UUID can be copied and a row found by grep."""
    rows = [_HEADER, *map(_row, gpus)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        printable(
            f"Driver {probe.driver_version or _UNKNOWN}, CUDA {_dotted(probe.cuda_version) or _UNKNOWN}"
        ),
        "",
        *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows),
        "",
        printable(f"Verdict: {health.verdict} ({health.message})"),
    ]


def _row(judged: JudgedGpu) -> tuple[str, ...]:
    gpu, health = judged.gpu, judged.health
    cells = (
        "-" if gpu.index is None else str(gpu.index),
        gpu.uuid,
        gpu.name,
        gpu.pci_address,
        f"{gpu.memory_bytes // MIB} MiB" if gpu.memory_bytes else None,
        _dotted(gpu.compute_capability),
        _mig(gpu),
        gpu.fabric.state if gpu.fabric else None,
        ", ".join(filter(None, (health.verdict, health.message))),
    )
    return tuple(printable(cell or _UNKNOWN) for cell in cells)


def _mig(gpu: Gpu) -> str | None:
    if not gpu.mig_enabled:
        return None if gpu.mig_enabled is None else "off"
    profiles = Counter(instance.profile or _UNKNOWN for instance in gpu.mig_instances)
    return "on: " + (", ".join(f"{count} x {name}" for name, count in profiles.items()) or "no instances")
