"""The signals of a GPU that mean something only beside the node's other GPUs."""

from collections.abc import Iterator, Sequence

from nodeagent.gpus.readings import Gpu, Query
from nodeagent.gpus.signals import NVLINK_DEGRADED, GpuFinding, GpuVerdict, gpu_findings
from nodeagent.gpus.sysfs import BusGpu
from nodeagent.gpus.verdicts import Located

_DISPLAY_CARD = GpuFinding(
    GpuVerdict.HEALTHY, "DisplayCardUnlisted", "a display card on the PCI bus that NVML has never listed"
)
_OUTSIDE_FABRIC = GpuFinding(
    GpuVerdict.HEALTHY, NVLINK_DEGRADED, "NVLink is degraded: the node's other GPUs have joined the fabric"
)


def findings_among(gpus: Sequence[Gpu], bus: Sequence[BusGpu]) -> Iterator[Located]:
    working = {gpu.pci_address for gpu in gpus if Query.HANDLE not in gpu.errors}
    # Many data-centre GPUs have a display's PCI class, so one of a working model is a missing GPU.
    models = {device.model for device in bus if device.address in working and device.model}
    displays = {device.address for device in bus if device.mode == "graphics" and device.model not in models}
    has_fabric = any(gpu.fabric and gpu.fabric.state == "completed" and not gpu.fabric.error for gpu in gpus)
    for gpu in gpus:
        if working and gpu.index is None and gpu.pci_address in displays:
            yield gpu, _DISPLAY_CARD
            continue
        yield from ((gpu, finding) for finding in gpu_findings(gpu))
        # On a vGPU host every GPU gives this answer.
        if (
            has_fabric
            and gpu.fabric
            and (gpu.fabric.state, gpu.fabric.error) == ("completed", "NOT_SUPPORTED")
        ):
            yield gpu, _OUTSIDE_FABRIC
