"""The operator's ClusterPolicy, and what it puts in force on a node."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from gpulabels.keys import DRA_OPERANDS, MIG_CONFIG, PLUGIN_CONFIG, VGPU_CONFIG, WORKLOAD_CONFIG, Labels
from gpulabels.managers import MANAGERS
from gpulabels.operands import ALL_OPERANDS, CONTAINER, OPERANDS_OF, is_on, setting_of
from kubeio.objects import Json, dig, listed, mapping

CLUSTER_POLICIES = "/apis/nvidia.com/v1/clusterpolicies"

DEFAULT_MAPS = {MIG_CONFIG: "default-mig-parted-config", VGPU_CONFIG: "default-vgpu-devices-config"}
# The operand that reads each config label.
READER_OF = {PLUGIN_CONFIG: "device-plugin"} | {
    each.config_key: each.hosts[0] for each in MANAGERS.values() if each.config_key in DEFAULT_MAPS
}

# The section whose `enabled` decides whether an operand has a DaemonSet, and what an absent `enabled` means.
SECTION_OF: Mapping[str, tuple[str, bool]] = {
    "driver": ("driver", True),
    "container-toolkit": ("toolkit", True),
    "device-plugin": ("devicePlugin", True),
    "gpu-feature-discovery": ("gfd", True),
    "dcgm": ("dcgm", True),
    "dcgm-exporter": ("dcgmExporter", True),
    "mig-manager": ("migManager", True),
    "node-status-exporter": ("nodeStatusExporter", False),
    "vfio-manager": ("vfioManager", False),
    "kata-manager": ("kataManager", False),
    "cc-manager": ("ccManager", False),
    "sandbox-device-plugin": ("sandboxDevicePlugin", False),
    "kata-sandbox-device-plugin": ("kataSandboxDevicePlugin", True),
    "vgpu-manager": ("vgpuManager", False),
    "vgpu-device-manager": ("vgpuDeviceManager", False),
}
_OF_VMS = {operand for workload, names in OPERANDS_OF.items() if workload != CONTAINER for operand in names}


@dataclass(frozen=True)
class ClusterPolicy:
    name: str
    config_maps: Mapping[str, str]
    """By label key, where it names one other than the operator's default."""
    mig_strategy: str
    """The one that the device plugin is given, or "" if its config decides."""
    sandbox_workloads: bool
    default_workload: str
    spec: Json
    status: Json

    @classmethod
    def active(cls, objects: Iterable[Json]) -> Self | None:
        """The operator follows one ClusterPolicy, and marks any other as ignored."""
        followed = (each for each in objects if dig(each, "status", "state") != "ignored")
        policy = min(followed, key=lambda each: str(dig(each, "metadata", "creationTimestamp")), default=None)
        if policy is None:
            return None
        spec = mapping(policy, "spec")
        named = {key: dig(spec, SECTION_OF[reader][0], "config", "name") for key, reader in READER_OF.items()}
        sandbox = dig(spec, "sandboxWorkloads", "enabled") is True
        workload = str(dig(spec, "sandboxWorkloads", "defaultWorkload"))
        return cls(
            str(dig(policy, "metadata", "name")),
            {key: str(name) for key, name in named.items() if name and name != DEFAULT_MAPS.get(key)},
            _plugins_strategy(spec),
            sandbox,
            workload if sandbox and workload in OPERANDS_OF else CONTAINER,
            spec,
            mapping(policy, "status"),
        )

    @property
    def uses_driver_objects(self) -> bool:
        """NVIDIADrivers install the cluster's drivers."""
        return dig(self.spec, "driver", "useNvidiaDriverCRD") is True

    def why_disabled(self, operand: str) -> str:
        """Empty if the operand has a DaemonSet, or is none of ClusterPolicy's."""
        section, default = SECTION_OF.get(operand, ("", True))
        if dig(self.spec, section, "enabled") is False:
            return f"ClusterPolicy has {section}.enabled false"
        if not default and dig(self.spec, section, "enabled") is not True:
            return f"ClusterPolicy does not set {section}.enabled"
        if operand in _OF_VMS and not self.sandbox_workloads:
            return "ClusterPolicy does not set sandboxWorkloads.enabled"
        return ""

    def default_config(self, key: str) -> str:
        """What the reader of this label takes on a node without it, or ""."""
        return str(dig(self.spec, SECTION_OF[READER_OF[key]][0], "config", "default") or "")


def _plugins_strategy(spec: Json) -> str:
    """The operator applies the user's variables last."""
    own = [each for each in listed(spec, "devicePlugin", "env") if dig(each, "name") == "MIG_STRATEGY"]
    return str((own[-1].get("value") if own else dig(spec, "mig", "strategy")) or "")


def workload_of(labels: Labels, policy: ClusterPolicy | None) -> str:
    label = labels.get(WORKLOAD_CONFIG, "")
    if label in OPERANDS_OF and (policy is None or policy.sandbox_workloads):
        return label
    return policy.default_workload if policy else CONTAINER


def runs(operand: str, labels: Labels, policy: ClusterPolicy | None) -> bool:
    """The operand has a pod on this node, or will once its pauses are lifted."""
    is_wanted = is_on(labels, operand) and labels.get(ALL_OPERANDS) != "false"
    return is_wanted and not (policy and policy.why_disabled(operand))


def may_run(operand: str, labels: Labels, policy: ClusterPolicy | None) -> bool:
    """Also true where its label is absent, and the operator is yet to fill that in."""
    if setting_of(labels, operand):
        return runs(operand, labels, policy)
    return (
        not (policy and policy.why_disabled(operand))
        and labels.get(ALL_OPERANDS) != "false"
        and operand in OPERANDS_OF[workload_of(labels, policy)]
        and (operand == "driver" or (operand in DRA_OPERANDS) == is_on(labels, "dra-driver"))
    )
