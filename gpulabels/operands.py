"""The GPU Operator's operands: which workload each serves, and which wait for a validator."""

from collections.abc import Mapping

from gpulabels.deploy import DeployValue
from gpulabels.keys import DRA_OPERANDS, Labels, deploy_key

CONTAINER = "container"
VM_PASSTHROUGH = "vm-passthrough"
VM_VGPU = "vm-vgpu"

_ON_EVERY_VM_HOST = ("sandbox-device-plugin", "sandbox-validator", "cc-manager")

OPERANDS_OF: Mapping[str, tuple[str, ...]] = {
    CONTAINER: (
        "driver",
        "container-toolkit",
        "operator-validator",
        "device-plugin",
        "gpu-feature-discovery",
        "dcgm",
        "dcgm-exporter",
        "node-status-exporter",
        "mig-manager",
        *DRA_OPERANDS,
    ),
    VM_PASSTHROUGH: ("vfio-manager", "kata-manager", "kata-sandbox-device-plugin", *_ON_EVERY_VM_HOST),
    VM_VGPU: ("vgpu-manager", "vgpu-device-manager", *_ON_EVERY_VM_HOST),
}
WORKLOAD_OPERANDS = tuple(dict.fromkeys(name for names in OPERANDS_OF.values() for name in names))
# The last two are other people's pods, which the managers pause whatever the workload.
OPERANDS = (*WORKLOAD_OPERANDS, "client", "nvsm")

# `false` here makes the operator remove the node's other deploy labels.
ALL_OPERANDS = deploy_key("operands")
PRE_INSTALLED = "pre-installed"
# The label by which NVIDIA's guide has the DRA driver's own chart select its nodes.
_DRA_OF_ITS_OWN_CHART = "nvidia.com/dra-kubelet-plugin"

# The operands whose first init container waits for a file that this validator writes.
WAITERS_OF: Mapping[str, tuple[str, ...]] = {
    "operator-validator": ("device-plugin", "gpu-feature-discovery", "dcgm", "dcgm-exporter", "mig-manager"),
    "sandbox-validator": ("sandbox-device-plugin", "kata-sandbox-device-plugin", "vgpu-device-manager"),
}
# Under newer operators, and with our injection, this one does not wait. No label tells which it is.
SELF_VALIDATING = "vgpu-device-manager"


def setting_of(labels: Labels, operand: str) -> str:
    """What the label says under any pauses, or "" if it is absent."""
    value = labels.get(deploy_key(operand), "")
    return DeployValue.parse(value).setting if "paused" in value else value


def is_on(labels: Labels, operand: str) -> bool:
    """The operand runs, or will once its pauses are lifted."""
    return setting_of(labels, operand) == "true"


def has_dra_driver(labels: Labels) -> bool:
    return is_on(labels, "dra-driver") or labels.get(_DRA_OF_ITS_OWN_CHART) == "true"


def is_chosen(value: str) -> bool:
    """A `false`, a word of the user's or another program's pause: nothing of NVIDIA's writes it again.

    A manager's pause on `true` is not. Kept on a node that has lost its GPU, nobody would lift it.
    """
    return DeployValue.parse(value).setting not in ("", "true", PRE_INSTALLED)
