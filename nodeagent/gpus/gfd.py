"""GPU Feature Discovery's labels for a probe, as it writes them without sharing or a timestamp. No I/O."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from enum import StrEnum

from gpulabels.keys import MAX_VALUE_LENGTH, NVIDIA_PREFIX
from nodeagent.gpus.readings import CRASHED, HUNG, MIB, Gpu, MigInstance, Probe, Query
from nodeagent.gpus.sysfs import BusGpu, VgpuGuest

Values = Mapping[str, object]


class MigStrategy(StrEnum):
    NONE = "none"
    SINGLE = "single"
    MIXED = "mixed"


_DISPLAYS = ("DGX Display", "NVIDIA DGX Display")
_FAMILIES = {
    1: "tesla", 2: "fermi", 3: "kepler", 5: "maxwell", 6: "pascal", 7: "volta", 8: "ampere", 9: "hopper",
    10: "blackwell", 12: "blackwell", 13: "rubin",
}  # fmt: skip
_LATER_FAMILIES = {7: (5, "turing"), 8: (9, "ada-lovelace")}
_NO_CLUSTER = "00000000-0000-0000-0000-000000000000"
_HEALTH_ONLY = {
    Query.UUID, Query.RECOVERY, Query.REMAPS, Query.SRAM, Query.ECC, Query.TEMPERATURE, Query.MINOR_NUMBER,
    Query.RETIRED_PAGES, Query.SLOWDOWN, Query.EXCLUDED,
}  # fmt: skip


def gfd_labels(
    probe: Probe, strategy: MigStrategy, bus: Sequence[BusGpu], machine: str, guest: VgpuGuest | None
) -> dict[str, str]:
    values = dict(_vgpu(guest))
    if gpus := _counted(probe):
        modes = {device.address: device.mode for device in bus}
        own_modes = {modes.get(gpu.pci_address or "", "unknown") for gpu in gpus}
        values |= {
            **_versions(probe),
            **_under("gpu", whole_gpu_values(probe)),
            **_mig(gpus, strategy),
            **_clique(gpus),
            "gpu.machine": label_value(machine) or "unknown",
            "gpu.mode": own_modes.pop() if len(own_modes) == 1 else "unknown",
            "mig.capable": str(any(gpu.mig_enabled is not None for gpu in gpus)).lower(),
            "mps.capable": "false",
        }
    return {NVIDIA_PREFIX + key: label_value(str(value)) for key, value in sorted(values.items())}


def is_complete(probe: Probe) -> bool:
    """Whether a label that is absent can be trusted to be absent."""
    errors = [*probe.errors.items(), *(error for gpu in probe.gpus for error in gpu.errors.items())]
    return bool(probe.gpus) and all(
        query in _HEALTH_ONLY and error not in (HUNG, CRASHED) for query, error in errors
    )


def whole_gpu_values(probe: Probe) -> Values:
    """One model speaks for a mixed node: one with MIG off, then the most numerous, then the largest."""
    gpus = _counted(probe)
    if not gpus:
        return {}
    counts = Counter(gpu.name for gpu in gpus)
    gpu = max(gpus, key=lambda g: (not g.mig_enabled, counts[g.name], g.memory_bytes or 0, g.name, g.index))
    values = dict(_resource(gpu, "", counts[gpu.name], replicas=0 if gpu.mig_enabled else 1))
    if gpu.memory_bytes:
        values["memory"] = gpu.memory_bytes // MIB
    if gpu.compute_capability:
        major, minor = gpu.compute_capability
        first_minor, later = _LATER_FAMILIES.get(major, (0, None))
        family = later if later and minor >= first_minor else _FAMILIES.get(major, "undefined")
        values |= {"compute.major": major, "compute.minor": minor, "family": family}
    return values


def label_value(text: str, suffix: str = "") -> str:
    """Cleaned as GFD does it, and then made valid, which GFD leaves out."""
    cleaned = "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split()).lstrip("-_.")
    return (cleaned[: MAX_VALUE_LENGTH - len(suffix)].rstrip("-_.") + suffix).lstrip("-")


def _counted(probe: Probe) -> list[Gpu]:
    return [gpu for gpu in probe.gpus if gpu.name and gpu.name not in _DISPLAYS]


def _under(prefix: str, values: Values) -> Values:
    return {f"{prefix}.{key}": value for key, value in values.items()}


def _resource(gpu: Gpu, suffix: str, count: int, replicas: int) -> Values:
    product = label_value(gpu.name or "", suffix)
    return {"product": product, "count": count, "replicas": replicas, "sharing-strategy": "none"}


def _versions(probe: Probe) -> Values:
    values: dict[str, object] = {}
    if probe.driver_version:
        major, minor, revision = [*probe.driver_version.split("."), "", ""][:3]
        common = {"major": major, "minor": minor}
        values |= _under(
            "cuda.driver-version", {**common, "revision": revision, "full": probe.driver_version}
        )
        values |= _under("cuda.driver", {**common, "rev": revision})
    if probe.cuda_version:
        major, minor = map(str, probe.cuda_version)
        values |= _under("cuda.runtime-version", {"major": major, "minor": minor, "full": f"{major}.{minor}"})
        values |= _under("cuda.runtime", {"major": major, "minor": minor})
    return values


def _mig(gpus: Sequence[Gpu], strategy: MigStrategy) -> Values:
    if strategy is MigStrategy.NONE:
        return {}
    profiles: dict[str, list[tuple[Gpu, MigInstance]]] = {}
    for gpu in gpus:
        for instance in gpu.mig_instances:
            if instance.profile:
                profiles.setdefault(instance.profile.replace("+", "."), []).append((gpu, instance))

    # A layout that could not be read, as without root, is not known to be invalid.
    all_read = not any(Query.MIG in gpu.errors for gpu in gpus)
    values: dict[str, object] = {"mig.strategy": strategy}
    if strategy is MigStrategy.MIXED:
        for profile, instances in profiles.items():
            values |= _under(f"mig-{profile}", _mig_resource(profile, instances))
    elif len(profiles) == 1 and all(gpu.mig_instances for gpu in gpus):
        values |= _under("gpu", _mig_resource(*profiles.popitem()))
    elif all_read and (enabled := [gpu for gpu in gpus if gpu.mig_enabled]):
        invalid = _resource(enabled[0], "-MIG-INVALID", count=0, replicas=0)
        values |= _under("gpu", {**invalid, "memory": 0, "sharing-strategy": ""})
    return values


def _mig_resource(profile: str, instances: Sequence[tuple[Gpu, MigInstance]]) -> Values:
    gpu, first = instances[0]
    return {
        **_resource(gpu, f"-MIG-{profile}", len(instances), replicas=1),
        **_under("engines", first.engines),
        "memory": first.memory_mib,
        "multiprocessors": first.multiprocessors,
        "slices.gi": first.gpu_slices,
        "slices.ci": first.compute_slices,
    }


def _clique(gpus: Sequence[Gpu]) -> Values:
    cliques = {
        f"{fabric.cluster_uuid}.{fabric.clique_id}"
        for fabric in (gpu.fabric for gpu in gpus)
        if fabric and fabric.state == "completed" and not fabric.error and fabric.cluster_uuid != _NO_CLUSTER
    }
    return {"gpu.clique": cliques.pop()} if len(cliques) == 1 else {}


def _vgpu(guest: VgpuGuest | None) -> Values:
    if guest is None:
        return {}
    values = {"vgpu.present": str(guest.present).lower()}
    if guest.host_driver_version:
        values["vgpu.host-driver-version"] = guest.host_driver_version
        values["vgpu.host-driver-branch"] = guest.host_driver_branch
    return values
