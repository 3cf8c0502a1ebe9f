"""How fast `validate` reacts to its node, and how long `preflight` holds up a pod."""

import os
import socket
import subprocess
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dev.bench.stopwatch import seconds_until, show_times
from dev.control_plane import NODES, ControlPlane
from dev.pod_parts import READ_NODES, has_namespaces
from dev.processes import Process, free_port
from dev.tools import own_command
from dev.verdicts import answering, verdict, with_silent_dns
from kubeio.objects import Json

AGENT = str(own_command("gpuwarden-agent"))
PREFLIGHT = (AGENT, "preflight")


def reaction(plane: ControlPlane, kubeconfig: Path, change: Json, *, writes_file: bool) -> float:
    node = plane.create_node()
    folder = plane.folder / node
    env = {"KUBECONFIG": str(kubeconfig), "NODE_NAME": node, "OUTPUT_DIR": str(folder)}
    with Process([AGENT, "validate"], folder.with_suffix(".log"), env) as process:
        process.wait_until(lambda: "waiting" in process.output(), "the node to be read")
        cause = partial(plane.admin.patch, f"{NODES}/{node}/status", change)
        seconds = seconds_until(lambda: process.popen.poll() == 0, cause)
    if (folder / "plugin-ready").exists() != writes_file:
        raise RuntimeError(f"the wrong outcome for {change}")
    return seconds


def preflights(
    url: str, folder: Path, says: str, runs: int, code: int = 0, command: Sequence[str] = PREFLIGHT
) -> list[float]:
    own = {"GPUWARDEN_AGENT_URL": url, "GPUWARDEN_TERMINATION_LOG": str(folder / "termination-log")}
    env = {**os.environ, **own, "NODE_NAME": "gpu-1"}
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        times.append(time.perf_counter() - started)
        if done.returncode != code or says not in done.stderr:
            raise RuntimeError(f"exit {done.returncode}: {done.stderr}")
    return times


def time_validate(plane: ControlPlane) -> None:
    kubeconfig = plane.service_account("bench", "validator", [READ_NODES])
    label = {"metadata": {"labels": {"nvidia.com/gpu.deploy.device-plugin": "false"}}}
    capacity = {"status": {"capacity": {"nvidia.com/gpu": "8"}}}
    for what, change, writes_file in (("label", label, False), ("capacity", capacity, True)):
        times = [reaction(plane, kubeconfig, change, writes_file=writes_file) for _ in range(10)]
        show_times(f"validate: late {what} to exit", times, "1 s")


def time_preflight(folder: Path) -> None:
    with answering(verdict("healthy")) as url:
        show_times("preflight: healthy", preflights(url, folder, "are healthy", 20), "1 s")
    with answering(verdict("failed")) as url:
        show_times("preflight: failed", preflights(url, folder, "has failed", 5, code=42), "1 s")
    with answering(verdict("failed", ageSeconds=600)) as url:
        show_times("preflight: old verdict", preflights(url, folder, "s old", 5), "3 s")
    url = f"http://127.0.0.1:{free_port()}"
    show_times("preflight: no agent", preflights(url, folder, "cannot reach", 5), "3 s")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        show_times("preflight: silent agent", preflights(url, folder, "no answer", 3), "3 s")
    if has_namespaces():
        times = preflights("", folder, "no answer", 3, command=with_silent_dns(PREFLIGHT, folder))
        show_times("preflight: silent name server", times, "3 s")


def main() -> None:
    with ControlPlane() as plane:
        time_validate(plane)
        time_preflight(plane.folder)


if __name__ == "__main__":
    main()
