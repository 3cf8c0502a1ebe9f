"""The controller over 5,000 nodes and 40,000 operand pods: its memory, its CPU, and 150 failures at once."""

import itertools
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import click

from dev.bench.big_fleet import fill, node_name
from dev.bench.stopwatch import show
from dev.control_plane import NODES, ControlPlane
from dev.controller import LocalController, enforcing
from dev.operator_objects import installed_operator
from dev.processes import wait_until
from dev.usage import cpu_seconds
from kubeio.client import METADATA, PatchType
from kubeio.objects import Json, mapping
from kubeio.tasks import supervise

FAILURES, AFTER_SECONDS = 150, 10
# A kubelet and an agent each write their node's status every five minutes.
HEARTBEAT_SECONDS = 150
AUDITED_AT = "gpuwarden_fleet_audit_timestamp_seconds"


def report(plane: ControlPlane, number: int, status: str) -> float:
    """Writes GPUHealthy in the agent's place. Returns when that was sent."""
    now, sent = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", time.monotonic()
    reason = "Healthy" if status == "True" else "Xid"
    condition = {"type": "GPUHealthy", "status": status, "reason": reason, "lastHeartbeatTime": now}
    path = f"{NODES}/{node_name(number)}/status"
    plane.admin.patch(path, {"status": {"conditions": [condition]}}, PatchType.STRATEGIC)
    return sent


def beat(plane: ControlPlane, count: int, done: threading.Event, sent: list[float]) -> None:
    """As often as the whole fleet would, and never on a node that is to fail."""
    started = time.monotonic()
    for turn, number in enumerate(itertools.cycle(range(FAILURES, count))):
        if done.wait(started + turn * HEARTBEAT_SECONDS / count - time.monotonic()):
            return
        sent.append(report(plane, number, "True"))


def next_audit(controller: LocalController) -> None:
    last = controller.metric(AUDITED_AT)
    wait_until(lambda: controller.metric(AUDITED_AT) not in (None, last), "an audit", 900, interval=3)


def delays_of_closing(plane: ControlPlane) -> list[float]:
    version = plane.admin.get(NODES, {"limit": 1})["metadata"]["resourceVersion"]
    with ThreadPoolExecutor(30) as pool:
        failed_at = list(pool.map(lambda number: report(plane, number, "False"), range(FAILURES)))
    closed_at: dict[str, float] = {}
    query: Json = {"watch": "true", "resourceVersion": version, "timeoutSeconds": 120}
    for line in plane.admin.lines(NODES, query, silence=120, accept=METADATA):
        metadata = json.loads(line)["object"]["metadata"]
        if "gpuwarden.dev/controller" in mapping(metadata, "annotations"):
            closed_at.setdefault(metadata["name"], time.monotonic())
        if len(closed_at) == FAILURES:
            break
    if untainted := [each for each in map(node_name, range(FAILURES)) if not is_closed(plane, each)]:
        raise RuntimeError(f"{len(untainted)} failed nodes were not closed")
    return [closed_at[node_name(number)] - at - AFTER_SECONDS for number, at in enumerate(failed_at)]


def is_closed(plane: ControlPlane, node: str) -> bool:
    taint = {"key": "status-taint.cluster-autoscaler.kubernetes.io/gpuwarden", "effect": "NoSchedule"}
    return taint in plane.admin.get(f"{NODES}/{node}")["spec"].get("taints", ())


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


@click.command()
@click.option("--nodes", "count", default=5000, type=click.IntRange(2 * FAILURES), show_default=True)
def main(count: int) -> None:
    values = enforcing(quarantine={"afterSeconds": AFTER_SECONDS, "maxNodes": FAILURES})
    with ControlPlane() as plane, installed_operator(plane, {}):
        fill(plane, count)
        controller, started = LocalController(plane, values), time.monotonic()
        controller.start()
        with controller.process:
            pid, done, beats = controller.process.pid, threading.Event(), list[float]()
            controller.wait_until_leading(900)
            show(f"start, {count} nodes and {8 * count} pods", f"{time.monotonic() - started:.0f} s", "none")
            heart = supervise("heartbeats", lambda: beat(plane, count, done, beats), done.set)

            # From the end of one audit to the end of the next, so that the audit counts in full.
            next_audit(controller)
            cpu, started, before = cpu_seconds(pid), time.monotonic(), len(beats)
            next_audit(controller)
            seconds = time.monotonic() - started
            load = (
                f"{(len(beats) - before) / seconds:.0f} heartbeats a second and one audit in {seconds:.0f} s"
            )
            show(f"CPU with {load}", f"{(cpu_seconds(pid) - cpu) / seconds:.1%} of a core", "at most 10%")

            delays = delays_of_closing(plane)
            ninetieth = statistics.quantiles(delays, n=10)[8]
            show(
                f"{FAILURES} failures at once, closed after afterSeconds",
                f"p90 {ninetieth:.1f} s, the last {max(delays):.1f} s",
                "all within 10 s",
            )
            show("peak resident memory", f"{peak_mib(pid):.0f} MiB", "at most 300 MiB")
            done.set()
            heart.join()


if __name__ == "__main__":
    main()
