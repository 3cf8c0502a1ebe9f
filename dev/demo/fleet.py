"""`status` shows a fleet on one screen, and `explain` says what has stalled its driver upgrade."""

from collections.abc import Iterator
from contextlib import ExitStack

from rich.console import Console

from dev.control_plane import NODES, ControlPlane
from dev.demo.commands import run
from dev.fleet_objects import operand_pods, serving_node, waiting
from dev.operator_objects import existing, installed_operator
from kubeio.objects import Json

_PODS = "/api/v1/namespaces/gpu-operator/pods"
_POOL, _STATE = "karpenter.sh/nodepool", "nvidia.com/gpu-driver-upgrade-state"
_SELECTOR = f"{_POOL} in (training,inference)"
_STALLED = "training-3"


def _objects() -> Iterator[Json]:
    for number in range(6):
        name, is_done = f"training-{number}", number < 3
        version = {"nvidia.com/cuda.driver-version.full": "580.95.05" if is_done else "570.172.08"}
        state = (
            "upgrade-done" if is_done else "pod-restart-required" if name == _STALLED else "upgrade-required"
        )
        node = serving_node(
            name, {_POOL: "training", _STATE: state, **version}, {} if name == _STALLED else None
        )
        yield node | {"spec": {"unschedulable": name == _STALLED}}
        if name == _STALLED:
            held: Json = {"init": {"state": {"running": {}}}}
            yield from operand_pods(
                name,
                driver={"init": waiting("CrashLoopBackOff", 41)},
                container_toolkit=held,
                device_plugin=held,
            )
        else:
            yield from operand_pods(name)
    for number in range(4):
        labels = {_POOL: "inference", "nvidia.com/gpu.product": "NVIDIA-L40S", "nvidia.com/gpu.count": "4"}
        node = serving_node(name := f"inference-{number}", labels, {"nvidia.com/gpu": 4})
        yield node | {"spec": {"unschedulable": number == 2}}
        yield from operand_pods(name)


def play(plane: ControlPlane, console: Console) -> None:
    console.rule("Does each node serve its GPUs, and if not, why?")
    with ExitStack() as stack:
        stack.enter_context(installed_operator(plane, {}))
        for each in _objects():
            if each["kind"] == "Pod":
                plane.ensure_account("gpu-operator", each["spec"]["serviceAccountName"])
            path = stack.enter_context(existing(plane, _PODS if each["kind"] == "Pod" else NODES, each))
            plane.admin.patch(f"{path}/status", {"status": each["status"]})  # In its kubelet's place.
        status = run(plane, console, "status", "-l", _SELECTOR)
        explanation = run(plane, console, "explain", _STALLED)
    if "8 of 10 GPU nodes serving" not in status or "[upgrade-stalled]" not in explanation:
        raise RuntimeError("the stalled upgrade was not shown")
