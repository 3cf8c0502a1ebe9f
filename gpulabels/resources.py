"""The extended resources under which a node offers NVIDIA GPUs."""

import re

WHOLE_GPU = "nvidia.com/gpu"
MIG_PREFIX = "nvidia.com/mig-"
SHARED_SUFFIX = ".shared"

# Of the device plugin, and of the sandbox plugins, which name a resource after the card or the vGPU type.
_NVIDIAS = re.compile(r"nvidia\.com/(gpu([.-].*)?|mig-.+|pgpu|[A-Z].*)")
# NVIDIA's network operator uses the same prefix, and other vendors the same word.
_NO_GPU = re.compile(
    r"hostdev|rdma|roce|sriov|mlnx|/ib|nic|net|switch|imex|dpu|/bf|amd|intel|mem|core|priority"
)
_COUNT = re.compile(r"(\d{1,12})(k|M|)")


def is_gpu_resource(name: str) -> bool:
    return _NVIDIAS.fullmatch(name) is not None


def may_be_gpu_resource(name: str) -> bool:
    """Also a renamed resource, or one of another plugin that shares GPUs."""
    is_likely = name.startswith("nvidia.com/") or "gpu" in name
    return is_likely and (is_gpu_resource(name) or not _NO_GPU.search(name))


def device_count(quantity: object) -> int:
    """The API server writes 1000 as `1k`. Anything that is no whole number counts as 0."""
    match = _COUNT.fullmatch(str(quantity))
    return int(match[1]) * {"": 1, "k": 10**3, "M": 10**6}[match[2]] if match else 0
