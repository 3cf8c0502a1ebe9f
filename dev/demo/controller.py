"""With nobody watching, the controller closes and reopens a node, and lifts an abandoned pause."""

import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from dev.agent import LocalAgent, agent_account
from dev.control_plane import NODES, ControlPlane
from dev.controller import LocalController, enforcing
from dev.fleet_objects import operand_pod, serving_node
from dev.nvml import GPU_IS_LOST, h100s
from dev.operator_objects import existing
from dev.processes import wait_until

_EVENTS = "/api/v1/namespaces/default/events"
_PODS = "/api/v1/namespaces/gpu-operator/pods"
_PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
_QUARANTINE = "status-taint.cluster-autoscaler.kubernetes.io/gpuwarden"


def play(plane: ControlPlane, console: Console) -> None:
    console.rule("The fleet mends itself")
    console.print("The controller is set to enforce, and its waits are cut to one second.")
    values = enforcing(quarantine={"afterSeconds": 1, "releaseAfterSeconds": 1}, pauses={"afterSeconds": 1})
    with LocalController(plane, values):
        _close_and_reopen(plane, console)
        _lift_a_pause(plane, console)


def _close_and_reopen(plane: ControlPlane, console: Console) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalAgent(plane, agent_account(plane), Path(folder), {"nvidia.com/gpu.present": "true"}) as agent,
    ):

        def show(reason: str, expected: list[str]) -> None:
            _show_event(plane, console, agent.node_name, reason)
            taints = agent.node()["spec"].get("taints", ())
            ours = [each["effect"] for each in taints if each["key"] == _QUARANTINE]
            if ours != expected:
                raise RuntimeError(f"after {reason}, the node has the taints {taints}")
            console.print(f"  Our taint: {f'{_QUARANTINE}:{ours[0]}' if ours else 'none'}")

        agent.nvml.write(gpus := h100s(8))
        agent.start("--interval=0.1")
        agent.wait_for("True")

        console.print(f"\nGPU 3 of {agent.node_name} falls off the bus.")
        gpus[3].handle = GPU_IS_LOST
        agent.nvml.write(gpus)
        show("NodeClosed", ["NoSchedule"])

        console.print("\nThe GPU comes back.")
        agent.nvml.write(h100s(8))
        show("NodeReopened", [])


def _lift_a_pause(plane: ControlPlane, console: Console) -> None:
    name, pause = "gpu-12", "paused-for-mig-change"
    node = serving_node(name, {_PLUGIN: pause, "nvidia.com/mig.config.state": "failed"})
    console.print(f"\nThe MIG manager of {name} has given up and left its pause. The driver is down.")
    with existing(plane, NODES, node):
        _show_event(plane, console, name, "PauseNotLifted")
        _show_plugin(plane, console, name, pause)

        console.print("\nThe driver becomes ready, which completes the proof.")
        driver = operand_pod("driver", name)
        plane.ensure_account("gpu-operator", driver["spec"]["serviceAccountName"])
        with existing(plane, _PODS, driver) as path:
            plane.admin.patch(f"{path}/status", {"status": driver["status"]})  # In its kubelet's place.
            _show_event(plane, console, name, "PauseLifted")
        _show_plugin(plane, console, name, "true")


def _show_event(plane: ControlPlane, console: Console, node: str, reason: str) -> None:
    selector = {"fieldSelector": f"involvedObject.name={node},reason={reason}"}
    events = wait_until(lambda: plane.admin.get(_EVENTS, selector)["items"], f"{reason} on {node}")
    console.print(Text.assemble((f"  {reason}: ", "bold"), events[0]["message"]))


def _show_plugin(plane: ControlPlane, console: Console, node: str, expected: str) -> None:
    if (value := plane.labels(node)[_PLUGIN]) != expected:
        raise RuntimeError(f"the device plugin's label is {value!r}")
    console.print(f"  {_PLUGIN}={value}")
