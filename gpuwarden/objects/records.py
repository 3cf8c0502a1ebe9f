"""Cuts an object down to its record in the fleet's model, so that a large cluster fits in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from gpuconfig.configmaps import Offer, offer_of
from gpuconfig.settings.config import Config
from gpulabels.keys import GPU_PRESENT, Labels
from gpulabels.resources import DRA_DRIVER
from gpuwarden.objects import kinds
from gpuwarden.objects.kinds import Resource
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import MPS_CAPABLE, REQUIRED_TERMS, OperandPod, operand_of
from gpuwarden.objects.pool_template import Template
from gpuwarden.objects.selectors import has_labels, selects
from kubeio.objects import Json, dig, listed, mapping


@dataclass(frozen=True)
class DaemonSet:
    name: str
    operand: str | None
    selector: Labels
    tolerations: tuple[Json, ...]
    terms: tuple[Json, ...] = ()
    """Of its required node affinity."""

    @classmethod
    def of(cls, daemon_set: Json) -> Self:
        spec = dig(daemon_set, "spec", "template", "spec")
        selector = mapping(spec, "nodeSelector")
        operand = None if MPS_CAPABLE in selector else operand_of(spec)
        tolerations, terms = listed(spec, "tolerations"), listed(spec, *REQUIRED_TERMS)
        return cls(_name(daemon_set), operand, selector, tuple(tolerations), tuple(terms))

    @property
    def is_for_linux(self) -> bool:
        os = "kubernetes.io/os"
        terms = [
            [each for each in listed(term, "matchExpressions") if dig(each, "key") == os]
            for term in self.terms
        ]
        is_allowed = any(selects({"matchExpressions": each}, {os: "linux"}) for each in terms or [[]])
        return is_allowed and self.selector.get(os, "linux") == "linux"

    def selects(self, labels: Labels) -> bool:
        return has_labels(self.selector, labels) and any(selects(each, labels) for each in self.terms or [{}])


@dataclass(frozen=True)
class Driver:
    """An NVIDIADriver."""

    name: str
    selector: Labels
    is_fallback: bool
    """It takes only the nodes that no other selects."""
    is_ready: bool

    @classmethod
    def of(cls, driver: Json) -> Self:
        selector = mapping(driver, "spec", "nodeSelector") or {GPU_PRESENT: "true"}
        is_ready = dig(driver, "status", "state") == "ready"
        return cls(_name(driver), selector, dig(driver, "spec", "default") is True, is_ready)


@dataclass(frozen=True, slots=True)
class Slice:
    """A ResourceSlice of NVIDIA's DRA driver."""

    node: str
    generation: int
    devices: int
    gpus: frozenset[str]
    """The physical GPUs behind those devices."""

    @classmethod
    def of(cls, item: Json) -> Self | None:
        if dig(item, "spec", "driver") != DRA_DRIVER:
            return None
        devices, generation = listed(item, "spec", "devices"), dig(item, "spec", "pool", "generation")
        node = str(dig(item, "spec", "nodeName") or dig(item, "spec", "pool", "name"))
        return cls(
            node,
            generation if isinstance(generation, int) else 0,
            len(devices),
            frozenset(map(_gpu_behind, devices)),
        )


def _gpu_behind(device: Any) -> str:
    attributes = dig(device, "attributes") or dig(device, "basic", "attributes")
    uuid = dig(attributes, "parentUUID", "string") or dig(attributes, "uuid", "string")
    return str(uuid or str(dig(device, "name")).partition("-mig-")[0])


@dataclass(frozen=True)
class HeldClaim:
    """A ResourceClaim that has GPUs of NVIDIA's DRA driver to itself."""

    name: str
    node: str

    @classmethod
    def of(cls, claim: Json) -> Self | None:
        for device in listed(claim, "status", "allocation", "devices", "results"):
            if dig(device, "driver") == DRA_DRIVER and not dig(device, "adminAccess"):
                return cls(f"{dig(claim, 'metadata', 'namespace')}/{_name(claim)}", str(dig(device, "pool")))
        return None


@dataclass(frozen=True)
class Budget:
    """A PodDisruptionBudget that allows no eviction now."""

    namespace: str
    name: str
    selector: Json

    @classmethod
    def of(cls, budget: Json) -> Self | None:
        selector = dig(budget, "spec", "selector")
        if dig(budget, "status", "disruptionsAllowed") != 0 or not isinstance(selector, dict):
            return None
        return cls(str(dig(budget, "metadata", "namespace") or "default"), _name(budget), selector)


def _named_offer(config_map: Json) -> tuple[str, Offer]:
    return _name(config_map), offer_of(config_map)


def _name(item: Json) -> str:
    return str(dig(item, "metadata", "name"))


_CUTS: Mapping[Resource, Callable[[Json], Any]] = {
    kinds.NODES: Node.of,
    kinds.CONFIG_MAPS: _named_offer,
    kinds.DAEMON_SETS: DaemonSet.of,
    kinds.AGENTS: DaemonSet.of,
    kinds.DRIVERS: Driver.of,
    kinds.SLICES: Slice.of,
    kinds.BUDGETS: Budget.of,
    **{resource: partial(Template.of, resource) for resource in kinds.TEMPLATES},
}


def record_of(resource: Resource, item: Json, config: Config) -> Any:
    """None for an object that no check needs. One of a kind that has no record of its own stays whole."""
    if resource is kinds.PODS:
        return OperandPod.of(item, config.writer_table)
    return _CUTS[resource](item) if resource in _CUTS else item
