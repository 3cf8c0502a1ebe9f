"""The fleet commands over 5,000 nodes and 40,000 operand pods of real size, against a bare read of both."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from dev.bench import big_fleet
from dev.bench.real_size import real_size_node
from dev.bench.stopwatch import show
from dev.control_plane import ControlPlane
from dev.operator_objects import installed_operator, mig_config_map
from dev.tools import own_command
from kubeio.objects import Json

MAPS = "/api/v1/namespaces/gpu-operator/configmaps"
FAULTY_ONE_IN = 10
ROUNDS = 5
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


class CommandRun(NamedTuple):
    report: Json
    seconds: float
    peak_mib: float


def _run(kubeconfig: Path, *arguments: str) -> CommandRun:
    command = [sys.executable, "-S", "-c", _LAUNCHER, str(own_command("gpuwarden")), *arguments, "-o", "json"]
    started = time.perf_counter()
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, "KUBECONFIG": str(kubeconfig)}
    )
    seconds = time.perf_counter() - started
    if not done.stdout:
        raise RuntimeError(done.stderr)
    return CommandRun(json.loads(done.stdout), seconds, int(done.stderr.split()[-1]) / 1024)


def _spread(seconds: Sequence[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def _show_runs(what: str, runs: Sequence[CommandRun], yardstick: float, limit: str) -> float:
    """Returns the median."""
    seconds, peak = [run.seconds for run in runs], max(run.peak_mib for run in runs)
    median = statistics.median(seconds)
    show(what, f"{_spread(seconds)}, {median / yardstick:.2f} times, {peak:.0f} MiB", f"at most {limit}")
    return median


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
        # In turns, as the API server's collector makes any one of them take up to twice as long.
        rounds = [
            (big_fleet.bare_read(plane), _run(plane.kubeconfig, "audit"), _run(plane.kubeconfig, "status"))
            for _ in range(ROUNDS)
        ]
        reads, audits, statuses = zip(*rounds, strict=True)
        bare, pods, size = statistics.median_low(reads)
        spread = _spread([each[0] for each in reads])
        show(f"a bare read of {count:,} nodes and {pods:,} pods of {size:.0f} KB", spread, "")
        _expect([run.report["faults"] for run in (*audits, *statuses)], [1] * 2 * ROUNDS)
        _expect(statuses[0].report["total"]["serving"], count)
        _show_runs("audit from a cluster", audits, bare, "1.5 bare reads")
        healthy = _show_runs("status from a cluster", statuses, bare, "0.5 bare reads")
        report, seconds, _ = _run(plane.kubeconfig, "explain", big_fleet.node_name(count - 1))
        _expect(report["state"], "serving")
        show("explain from a cluster", f"{seconds:.1f} s", "at most 3 s")

        big_fleet.break_every_node(plane, count)
        broken = [_run(plane.kubeconfig, "status") for _ in range(ROUNDS)]
        _expect(broken[0].report["total"]["states"], {"not-serving": count})
        _show_runs("status with every node broken", broken, healthy, "5 times a healthy fleet's")


if __name__ == "__main__":
    main()
