"""Whether a pod holds GPUs of its node, and who gave them to it."""

from enum import StrEnum

from gpulabels.keys import is_deploy_key
from gpulabels.resources import may_be_gpu_resource
from kubeio.objects import Json, dig, listed, mapping


class Allocator(StrEnum):
    """Neither knows what the other has handed out."""

    PLUGIN = "the device plugin"
    DRA = "DRA"


def allocator_of(pod: Json) -> Allocator | None:
    """None for a pod without GPUs. A claim counts whatever its device, since the pod does not say which."""
    if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
        return None
    containers = (*listed(pod, "spec", "containers"), *listed(pod, "spec", "initContainers"))
    if any(
        may_be_gpu_resource(str(name)) and str(quantity) != "0"
        for each in containers
        for side in ("limits", "requests")
        for name, quantity in mapping(each, "resources", side).items()
    ):
        return Allocator.DRA if dig(pod, "status", "extendedResourceClaimStatus") else Allocator.PLUGIN
    return Allocator.DRA if listed(pod, "spec", "resourceClaims") else None


def is_operands(pod: Json) -> bool:
    """Some operands hold GPUs or claims too, and their manager stops them itself."""
    return any(map(is_deploy_key, mapping(pod, "spec", "nodeSelector")))
