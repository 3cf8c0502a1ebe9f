"""A mistyped label is refused; `audit` finds what was wrong already, and `unpause` cures a node."""

from contextlib import ExitStack

from rich.console import Console
from rich.text import Text

from dev.control_plane import NODES, ControlPlane
from dev.demo.commands import run
from dev.demo.report import recorded
from dev.operator_objects import CONTAINER_NODE, existing, installed_operator, mig_config_map
from dev.writes import write_labels

PLUGIN = "nvidia.com/gpu.deploy.device-plugin"
MIG_CONFIG = "nvidia.com/mig.config"
FLEET = {
    "gpu-1": {},
    "gpu-2": {PLUGIN: "paused-for-driver-upgrade"},
    "gpu-3": {"nvidia.com/gpu.workload.config": "vm_vgpu"},
}


def play(plane: ControlPlane, console: Console) -> None:
    with ExitStack() as stack:
        stack.enter_context(installed_operator(plane, {"migManager": {"config": {"name": "mig-layouts"}}}))
        maps = "/api/v1/namespaces/gpu-operator/configmaps"
        stack.enter_context(existing(plane, maps, mig_config_map("mig-layouts")))
        for name, labels in FLEET.items():
            metadata = {"name": name, "labels": CONTAINER_NODE | labels | {"pool": "training"}}
            stack.enter_context(existing(plane, NODES, {"metadata": metadata}))

        console.rule("A mistake is refused when it is made")
        with recorded(plane, {"rereadSeconds": 10}):
            answer = write_labels(plane.admin, "gpu-1", {MIG_CONFIG: "all-1g.10g"})
        console.print(Text(f"An admin labels gpu-1 with {MIG_CONFIG}=all-1g.10g", "bold"))
        console.print(Text(f"{answer.status} {answer.message}\n", "red"))
        if answer.status != 403 or "all-1g.10gb" not in answer.message:
            raise RuntimeError(f"the mistake was not refused: {answer}")

        console.rule("An audit finds what is wrong already, with nothing installed")
        report = run(plane, console, "audit", "-l", "pool=training", expected_exit=1)
        run(plane, console, "unpause", "gpu-2", "--yes")
        if "2 faults" not in report or plane.labels("gpu-2")[PLUGIN] != "true":
            raise RuntimeError("the abandoned pause was not found and cured")
