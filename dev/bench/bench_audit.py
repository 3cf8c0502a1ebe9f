"""The fleet commands over 5,000 nodes and 40,000 operand pods of real size, against a bare read of both."""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dev.bench import big_fleet
from dev.bench.real_size import real_size_node
from dev.bench.stopwatch import show
from dev.control_plane import ControlPlane
from dev.operator_objects import installed_operator, mig_config_map
from dev.tools import own_command
from kubeio.objects import Json

MAPS = "/api/v1/namespaces/gpu-operator/configmaps"
FAULTY_ONE_IN = 10
# The quickest counts, of the bare read too. The first read after a fill is the slowest by far.
ROUNDS = 3
_MISTAKE = {"nvidia.com/gpu.deploy.client": "False"}
# A child's peak memory starts at its parent's, so a small process starts each command.
_LAUNCHER = """
import os, subprocess, sys
child = subprocess.Popen(sys.argv[1:])
print(os.wait4(child.pid, 0)[2].ru_maxrss, file=sys.stderr)
"""


def _generated_config(number: int) -> Json:
    layouts = {f"all-{size}g.{size * 10}gb": {f"{size}g.{size * 10}gb": 7 // size} for size in range(1, 8)}
    return mig_config_map(f"{big_fleet.node_name(number)}-mig-config", {"all-disabled": {}, **layouts})


def _save(path: Path, count: int) -> None:
    """Indented as kubectl does it."""
    with path.open("w") as file:
        file.write('{\n    "apiVersion": "v1",\n    "items": [\n')
        for number in range(count):
            node = real_size_node(big_fleet.node_name(number), 150)
            node["metadata"]["labels"] |= {} if number % FAULTY_ONE_IN else _MISTAKE
            file.write((",\n" if number else "") + textwrap.indent(json.dumps(node, indent=4), " " * 8))
        file.write('\n    ],\n    "kind": "List"\n}\n')


def _run(kubeconfig: Path, *arguments: str) -> tuple[Json, float, float]:
    """The report, seconds, and peak resident MiB."""
    command = [sys.executable, "-S", "-c", _LAUNCHER, str(own_command("gpuwarden")), *arguments, "-o", "json"]
    started = time.perf_counter()
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "KUBECONFIG": str(kubeconfig)}
    )
    seconds = time.perf_counter() - started
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout), seconds, int(done.stderr.split()[-1]) / 1024


def _best_run(kubeconfig: Path, command: str) -> tuple[Json, float, float]:
    return min((_run(kubeconfig, command) for _ in range(ROUNDS)), key=lambda run: run[1])


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise RuntimeError(f"found {found}, and expected {expected}")


def main() -> None:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 5000
    faulty = range(0, count, FAULTY_ONE_IN)
    with tempfile.TemporaryDirectory() as folder:
        _save(path := Path(folder, "nodes.json"), count)
        report, seconds, peak = _run(Path(folder, "none"), "audit", "-f", str(path))
        _expect((report["checked"]["nodes"], len(report["findings"][0]["nodes"])), (count, len(faulty)))
        figure = f"{seconds:.1f} s, {peak:.0f} MiB"
        show(
            f"audit of {path.stat().st_size / 2**20:.0f} MiB of nodes in JSON",
            figure,
            "at most 10 s, 1024 MiB",
        )

    with ControlPlane() as plane, installed_operator(plane, {}), ThreadPoolExecutor(4) as pool:
        big_fleet.fill(plane, count)
        list(pool.map(lambda number: plane.admin.create(MAPS, _generated_config(number)), range(count)))
        list(pool.map(lambda number: plane.set_labels(big_fleet.node_name(number), _MISTAKE), faulty))
        bare, pods, size = min(big_fleet.bare_read(plane) for _ in range(ROUNDS))
        show(f"a bare read of {count:,} nodes and {pods:,} pods of {size:.0f} KB", f"{bare:.1f} s", "")
        for command, target in (("audit", "1.5"), ("status", "0.5")):
            report, healthy, peak = _best_run(plane.kubeconfig, command)
            _expect(report["faults"], 1)
            figure = f"{healthy:.1f} s, {healthy / bare:.2f} times that, {peak:.0f} MiB"
            show(f"{command} from a cluster", figure, f"at most {target} times, 200 MiB")
        _expect(report["total"]["serving"], count)
        report, seconds, _ = _run(plane.kubeconfig, "explain", big_fleet.node_name(count - 1))
        _expect(report["state"], "serving")
        show("explain from a cluster", f"{seconds:.1f} s", "at most 3 s")

        big_fleet.break_every_node(plane, count)
        report, seconds, peak = _best_run(plane.kubeconfig, "status")
        _expect(report["total"]["states"], {"not-serving": count})
        figure = f"{seconds:.1f} s, {seconds / healthy:.1f} times a healthy fleet's, {peak:.0f} MiB"
        show("status with every node broken", figure, "at most 5 times, 200 MiB")


if __name__ == "__main__":
    main()
