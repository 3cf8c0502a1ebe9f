"""What nodes are born from. The labels that a node registers with never reach the webhook."""

from dataclasses import dataclass
from typing import Any, Self

from gpulabels.keys import Labels
from gpuwarden.objects.kinds import MACHINE_SETS, NODE_POOLS, Resource
from gpuwarden.objects.taints import Taint
from kubeio.objects import Json, dig, listed, mapping

WHERE_IT_BELONGS = (
    "have the pool's template set it only at registration (Karpenter's startupTaints, Cluster API's "
    "propagation OnInitialization), or not at all"
)


@dataclass(frozen=True)
class Template:
    resource: Resource
    namespace: str
    name: str
    label_sets: tuple[Labels, ...]
    """The labels that every node gets, and then those with each value that a requirement leaves open."""
    taints: tuple[Taint, ...]
    lasting_taints: tuple[Taint, ...]
    """Those that the platform puts back on a node."""

    @classmethod
    def of(cls, resource: Resource, template: Json) -> Self | None:
        """None for a MachineSet that only copies its MachineDeployment."""
        metadata = template["metadata"]
        if any(dig(owner, "kind") == "MachineDeployment" for owner in listed(metadata, "ownerReferences")):
            return None
        required = required_values(template)
        fixed = {"karpenter.sh/nodepool": metadata["name"]} if resource is NODE_POOLS else {}
        fixed |= {key: values[0] for key, values in required if len(values) == 1}
        fixed |= node_labels_in(resource, template) or {}
        choices = [{**fixed, key: value} for key, values in required if key not in fixed for value in values]
        spec = dig(template, "spec", "template", "spec")
        taints = tuple(map(Taint.of, (*listed(spec, "taints"), *listed(spec, "startupTaints"))))
        lasting = [
            each
            for each in listed(spec, "taints")
            if resource in (NODE_POOLS, MACHINE_SETS) or dig(each, "propagation") == "Always"
        ]
        namespace = str(metadata.get("namespace") or "")
        return cls(
            resource, namespace, metadata["name"], (fixed, *choices), taints, tuple(map(Taint.of, lasting))
        )

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}".lstrip("/")


def node_labels_in(resource: Resource, template: Json) -> Any:
    machine = mapping(template, "spec", "template")
    return dig(machine.get("spec") if resource is MACHINE_SETS else machine, "metadata", "labels")


def required_values(pool: Json) -> list[tuple[str, list[str]]]:
    """Karpenter gives each node of the pool one of these values as a label."""
    return [
        (each.get("key"), listed(each, "values"))
        for each in listed(pool, "spec", "template", "spec", "requirements")
        if dig(each, "operator") == "In"
    ]
