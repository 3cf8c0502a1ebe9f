"""Whether a pod may start on a failed node."""

import pytest

from nodeagent.gpus.readings import Gpu, MigInstance
from nodeagent.monitor.devices import Device, clearance

GPU = "GPU-5a7d0000-0000-4000-8000-00000000000"
MIG = "MIG-5a7d0000-0000-4000-8000-00000000000"
PLUGIN, DRA = "nvidia.com/gpu", "gpu.nvidia.com"
ON_THE_FAILED_GPU = (False, "it holds GPU 1 (GPU-5a7d0000-0000-4000-8000-000000000001)")


def card(index, minor):
    instance = MigInstance(f"{MIG}{index}", "1g.10gb", 9984, 16, 1, 1, {})
    return Gpu(index, f"{GPU}{index}", minor_number=minor, mig_instances=[instance])


# GPU 1 has failed. Its device file is number 2, and that of GPU 2 is number 1.
GPUS = [card(0, 0), card(1, 2), card(2, 1)]
SOUND = [GPUS[0], GPUS[2]]


def cleared(*devices, sound=SOUND):
    return clearance([Device(*device) for device in devices], GPUS, sound)


@pytest.mark.parametrize(
    ("source", "on_the_sound_gpu", "on_the_failed_gpu"),
    [
        (PLUGIN, GPU + "2", GPU + "1"),
        ("nvidia.com/gpu.shared", GPU + "2::3", GPU + "1::3"),
        ("example.com/renamed", GPU + "2", GPU + "1"),
        ("nvidia.com/mig-1g.10gb", MIG + "2", MIG + "1"),
        ("nvidia.com/mig-1g.10gb", f"MIG-{GPU}2/7/0", f"MIG-{GPU}1/7/0"),
        (PLUGIN, "nvidia1", "nvidia2"),
        (PLUGIN, "nvidia1/vgpu0", "nvidia2/gi1"),
        (DRA, "gpu-1", "gpu-2"),
        (DRA, "gpu-1-mig-19-0-1", "gpu-2-mig-1g10gb-19-0"),
    ],
)
def test_each_kind_of_id_is_traced_to_one_gpu(source, on_the_sound_gpu, on_the_failed_gpu):
    assert cleared((source, on_the_sound_gpu)) == (True, "it holds only GPU 2")
    assert cleared((source, on_the_failed_gpu)) == ON_THE_FAILED_GPU


def test_one_failed_gpu_among_a_pods_devices_stops_it():
    assert cleared((PLUGIN, GPU + "0"), (PLUGIN, GPU + "2")) == (True, "it holds only GPU 0, GPU 2")
    assert cleared((PLUGIN, GPU + "0"), (PLUGIN, GPU + "1"), (PLUGIN, GPU + "2")) == ON_THE_FAILED_GPU


@pytest.mark.parametrize("other", [("rdma/ib", "0"), ("nvidia.com/hostdev", "x"), ("dra.net", "gpu-2")])
def test_a_device_that_is_no_gpu_neither_stops_a_pod_nor_clears_it(other):
    assert cleared(other, (PLUGIN, GPU + "0")) == (True, "it holds only GPU 0")
    assert cleared(other) == (False, "the kubelet lists no GPU for it")


@pytest.mark.parametrize(
    ("source", "name"),
    [(PLUGIN, GPU + "9"), (PLUGIN, MIG + "9"), (PLUGIN, "0"), (PLUGIN, "gpu-0"), (DRA, "gpu-9"), (DRA, "")],
)
def test_an_id_that_cannot_be_traced_stops_the_pod(source, name):
    why = f"its device '{name}' of {source} is on no GPU that answers"
    assert cleared((PLUGIN, GPU + "0"), (source, name)) == (False, why)


def test_a_share_that_another_scheduler_may_have_moved_stops_the_pod():
    why = "the ids of volcano.sh/vgpu-number do not tell which GPU a pod really gets"
    assert cleared(("volcano.sh/vgpu-number", GPU + "0-3")) == (False, why)


def test_nothing_starts_without_devices_or_without_a_sound_gpu():
    assert cleared() == (False, "the kubelet lists no GPU for it")
    assert cleared((PLUGIN, GPU + "1"), sound=[]) == ON_THE_FAILED_GPU
