"""`audit` on a node that has moved between the device plugin and DRA under its jobs."""

import pytest

from dev.fleet_objects import serving_node
from dev.operand_pods import gpu_pod
from tests.support.fleet import cures, findings

D = "nvidia.com/gpu.deploy."
DEVICES = [{"name": f"gpu-{minor}"} for minor in range(8)]
SLICE = {
    "kind": "ResourceSlice",
    "metadata": {"name": "slice"},
    "spec": {"driver": "gpu.nvidia.com", "nodeName": "gpu-1", "devices": DEVICES},
}
ON_DRA = serving_node(
    "gpu-1", {D + "device-plugin": "false", D + "dra-driver": "true"}, {"nvidia.com/gpu": 0}
)


def pod(**status):
    metadata = {"name": "train", "namespace": "team"}
    return gpu_pod(nodeName="gpu-1") | {"kind": "Pod", "metadata": metadata, "status": status}


def claim(**device):
    results = [{"driver": "gpu.nvidia.com", "pool": "gpu-1", "device": "gpu-0", **device}]
    status = {"allocation": {"devices": {"results": results}}}
    return {"kind": "ResourceClaim", "metadata": {"name": "gpu", "namespace": "team"}, "status": status}


def test_dra_offers_what_the_plugin_has_handed_out():
    assert findings(ON_DRA, SLICE, pod(phase="Running")) == [
        "fault gpus-offered-twice gpu-1: DRA offers GPUs that the device plugin has given to the pods "
        "team/train, so two jobs can get one GPU: keep new pods off until those have ended"
    ]
    assert "gpus-offered-twice" in findings(serving_node("gpu-1"), SLICE, pod())[0]
    assert cures(ON_DRA, SLICE, pod()) == ["kubectl cordon gpu-1"]


def test_the_plugin_offers_what_dra_has_handed_out():
    (found,) = findings(serving_node("gpu-1"), claim())
    assert (
        "gpus-offered-twice gpu-1: the device plugin offers GPUs that DRA has given to the claims team/gpu"
        in found
    )


@pytest.mark.parametrize(
    "objects",
    [
        (ON_DRA, SLICE, pod(phase="Succeeded"), claim()),
        (ON_DRA, SLICE, pod(extendedResourceClaimStatus={"resourceClaimName": "gpu"})),
        (serving_node("gpu-1"), pod(), claim(adminAccess=True)),
        (serving_node("gpu-1", {"nvidia.com/dra-kubelet-plugin": "true"}), pod()),
        (serving_node("gpu-1"), pod(), claim(driver="compute-domain.nvidia.com")),
    ],
)
def test_one_allocator_is_no_fault(objects):
    assert findings(*objects) == []
