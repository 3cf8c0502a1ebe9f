"""When a probe could disable a GPU in confidential-computing mode.

Such a GPU loses its keys, until a reset, when the driver stops it. Without persistence mode the driver does
that as the GPU's last session closes.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpulabels.keys import CC_MODE_STATE, Labels
from nodeagent.gpus.library import is_validated
from nodeagent.gpus.sysfs import bus_gpus

NOT_PROBED = (
    "not probed until nvidia-persistenced has started the GPUs, as a probe could disable a confidential one"
)

_GUEST_DEVICES = ("tdx_guest", "sev-guest")
# What each label's value begins with on a confidential node.
_SIGNS = {
    "cloud.google.com/gke-confidential-nodes-instance-type": ("TDX", "SEV"),
    "cloud.google.com/gke-confidential-nodes": ("true",),
    "feature.node.kubernetes.io/cpu-security.tdx.protected": ("true",),
    "node.kubernetes.io/instance-type": ("Standard_NCC", "standard_ncc"),
    CC_MODE_STATE: ("on", "devtools", "ppcie"),
}


@dataclass(frozen=True)
class KeyRisk:
    is_confidential_vm: bool = False
    # Whether closing a session would do nothing that has not been done already.
    is_past: bool = False

    @classmethod
    def read(cls, sysfs: Path, validations_dir: Path) -> Self:
        # The driver has interrupts for a GPU from its start to its stop, so this shows it without a session.
        started = [(gpu / "msi_irqs").is_dir() for gpu in sysfs.glob("bus/pci/drivers/nvidia/*:*")]
        bus = bus_gpus(sysfs)
        is_out_of_reach = bool(bus) and all(gpu.passthrough for gpu in bus)
        return cls(
            any((sysfs / "class/misc" / name).exists() for name in _GUEST_DEVICES),
            # The validator has opened and closed a session of its own.
            (bool(started) and all(started)) or is_validated(validations_dir) or is_out_of_reach,
        )

    def forbids_probe(self, labels: Labels) -> bool:
        is_labelled = any(labels.get(key, "").startswith(values) for key, values in _SIGNS.items())
        return (self.is_confidential_vm or is_labelled) and not self.is_past
