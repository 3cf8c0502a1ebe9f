"""What the rules know of the cluster: ClusterPolicy, and which ConfigMap lists a node's config names."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from gpulabels.keys import MIG_CONFIG, PLUGIN_CONFIG, VGPU_CONFIG
from gpulabels.operands import CONTAINER, OPERANDS_OF
from kubeio.objects import Json, dig
from webhook.policy.configmaps import Layout, Offer

CLUSTER_POLICIES = "/apis/nvidia.com/v1/clusterpolicies"

_SECTIONS = {MIG_CONFIG: "migManager", PLUGIN_CONFIG: "devicePlugin", VGPU_CONFIG: "vgpuDeviceManager"}
_DEFAULT_MAPS = {MIG_CONFIG: "default-mig-parted-config", VGPU_CONFIG: "default-vgpu-devices-config"}


@dataclass(frozen=True)
class ClusterPolicy:
    name: str
    config_maps: Mapping[str, str]
    """By label key, where it names one other than the operator's default."""
    mig_strategy: str
    sandbox_workloads: bool
    default_workload: str
    switched_off: frozenset[str]
    """The sections of its spec whose `enabled` is false."""
    spec: Json = field(default_factory=dict)

    @classmethod
    def active(cls, objects: Iterable[Json]) -> Self | None:
        """The operator follows one ClusterPolicy, and marks any other as ignored."""
        followed = (each for each in objects if dig(each, "status", "state") != "ignored")
        policy = min(followed, key=lambda each: str(dig(each, "metadata", "creationTimestamp")), default=None)
        if policy is None:
            return None
        spec = policy.get("spec")
        named = {key: dig(spec, section, "config", "name") for key, section in _SECTIONS.items()}
        sandbox = dig(spec, "sandboxWorkloads", "enabled") is True
        workload = str(dig(spec, "sandboxWorkloads", "defaultWorkload"))
        sections = spec if isinstance(spec, dict) else {}
        return cls(
            str(dig(policy, "metadata", "name")),
            {key: str(name) for key, name in named.items() if name and name != _DEFAULT_MAPS.get(key)},
            str(dig(spec, "mig", "strategy") or ""),
            sandbox,
            workload if sandbox and workload in OPERANDS_OF else CONTAINER,
            frozenset(name for name, section in sections.items() if dig(section, "enabled") is False),
            sections,
        )


@dataclass(frozen=True)
class NameList:
    source: str = ""
    names: tuple[str, ...] | None = None
    doubt: str = ""
    """Why the list is unknown or may be incomplete."""
    layouts: Mapping[str, Layout] = field(default_factory=dict)


@dataclass(frozen=True)
class Catalog:
    policy: ClusterPolicy | None
    offer: Callable[[str], Offer | None]
    """Looks up a ConfigMap of the operator's namespace."""
    doubt: str = ""
    """Why all this may be wrong. With a doubt, nothing is refused on its word."""

    @classmethod
    def unknown(cls, reason: str) -> Self:
        return cls(None, lambda _name: None, reason)

    def names(self, key: str, node: str | None) -> NameList:
        # A MIG manager that is given a ConfigMap generates none.
        if self.policy and (named := self.policy.config_maps.get(key)):
            return self._read(key, named)
        if key == PLUGIN_CONFIG:
            return NameList(doubt=self.doubt or "no ClusterPolicy names a ConfigMap for the device plugin")
        if key == VGPU_CONFIG:
            return self._read(key, _DEFAULT_MAPS[key])
        if node and (own := self._read(key, f"{node}-mig-config", "the node's own MIG ConfigMap")).names:
            return own
        return self._read(key, _DEFAULT_MAPS[key], doubt="a newer MIG manager generates a list for each node")

    def _read(self, key: str, name: str, source: str = "", doubt: str = "") -> NameList:
        source = source or f"the ConfigMap {name}"
        if (offer := self.offer(name)) is None:
            return NameList(doubt=self.doubt or f"{source} was not found")
        names = {MIG_CONFIG: offer.mig, PLUGIN_CONFIG: offer.keys or None, VGPU_CONFIG: offer.vgpu}[key]
        if names is None:
            return NameList(doubt=f"{source} holds no readable list")
        return NameList(source, names, self.doubt or doubt, offer.layouts)
