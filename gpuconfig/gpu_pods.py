"""Whether a pod holds GPUs of its node."""

from gpulabels.keys import is_deploy_key
from gpulabels.resources import may_be_gpu_resource
from kubeio.objects import Json, dig, listed, mapping


def uses_gpus(pod: Json) -> bool:
    """A claim counts whatever its device, since the pod does not say which it was given."""
    if dig(pod, "status", "phase") in ("Succeeded", "Failed"):
        return False
    containers = (*listed(pod, "spec", "containers"), *listed(pod, "spec", "initContainers"))
    return bool(listed(pod, "spec", "resourceClaims")) or any(
        may_be_gpu_resource(str(name)) and str(quantity) != "0"
        for each in containers
        for side in ("limits", "requests")
        for name, quantity in mapping(each, "resources", side).items()
    )


def is_gpu_job(pod: Json) -> bool:
    """Under DRA some operands hold claims too, and their manager stops them itself."""
    return uses_gpus(pod) and not any(map(is_deploy_key, mapping(pod, "spec", "nodeSelector")))
