"""GPUs fail, in the kernel log and in NVML, and their node's condition follows."""

import subprocess
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from dev.agent import LocalAgent, agent_account
from dev.control_plane import ControlPlane
from dev.nvml import GPU_IS_LOST, h100s
from dev.tools import own_command


def play(plane: ControlPlane, console: Console) -> None:
    console.rule("A GPU fails")
    console.print("No GPU is used here: libnvidia-ml.so.1 and the kernel log are stand-ins, fed from files.")
    console.print("The agent, pynvml and the API server are real.")
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalAgent(plane, agent_account(plane), Path(folder)) as agent,
    ):

        def show(status: str, label: str, named: str) -> None:
            message = agent.wait_for(status)["message"]
            value = plane.labels(agent.node_name)["gpuwarden.dev/healthy"]
            if value != label or named not in message:
                raise RuntimeError(f"the label is {value!r} and the condition says {message!r}")
            state = (f"  GPUHealthy={status}", "green" if status == "True" else "red")
            console.print(Text.assemble(state, f"  gpuwarden.dev/healthy={value}\n  {message}"))

        def probe_four_times() -> None:
            target = len(agent.nvml.sessions("close")) + 4
            agent.process.wait_until(lambda: len(agent.nvml.sessions("close")) >= target, "more probes")

        console.print("\nThe agent starts on a node with eight H100s.")
        agent.nvml.write(gpus := h100s(8))
        agent.start("--interval=0.1")
        show("True", "true", "8 GPUs")

        console.print(
            "\nA job reads a bad address on GPU 2, and the driver logs Xid 31. That is the job's fault."
        )
        agent.nvml.xid(gpus[2], 31)
        agent.process.wait_until(lambda: 'xid="xid-31"' in agent.get("/metrics"), "the Xid to be counted")
        probe_four_times()
        show("True", "true", "8 GPUs")

        console.print(
            "\nThe driver logs Xid 48 for GPU 5. NVML shows nothing, and clean probes do not clear it."
        )
        agent.nvml.xid(gpus[5], 48)
        probe_four_times()
        show("False", "false", f"{gpus[5].uuid}, {gpus[5].pci}): Xid 48")

        console.print(
            f"\nAn administrator resets the GPU, and says so.\n  $ gpuwarden release {agent.node_name}"
        )
        command = [
            str(own_command("gpuwarden")),
            "release",
            agent.node_name,
            f"--kubeconfig={plane.kubeconfig}",
        ]
        for line in subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.STDOUT, text=True
        ).splitlines():
            console.print(Text(f"  {line}"))
        show("True", "true", "8 GPUs")

        console.print("\nGPU 3 falls off the bus, and can no longer say its own name.")
        gpus[3].handle = GPU_IS_LOST
        agent.nvml.write(gpus)
        show("False", "false", str(gpus[3].uuid))

        console.print("\nIt is reset, and answers three probes in a row.")
        agent.nvml.write(h100s(8))
        show("True", "true", "8 GPUs")
