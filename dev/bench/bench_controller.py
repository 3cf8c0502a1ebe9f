"""The controller over 5,000 nodes, 40,000 operand pods and a full history: its memory and CPU."""

import itertools
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import click

from dev.bench.big_fleet import bare_read, fill, node_name
from dev.bench.big_history import faults, fill_history, inventory
from dev.bench.stopwatch import show
from dev.control_plane import NODES, ControlPlane
from dev.controller import LocalController, enforcing
from dev.operator_objects import installed_operator
from dev.processes import wait_until
from dev.usage import cpu_seconds
from gpulabels.agent import FAULTS_ANNOTATION, INVENTORY_ANNOTATION
from kubeio.client import METADATA, PatchType
from kubeio.objects import Json, mapping
from kubeio.tasks import supervise

FAILURES, AFTER_SECONDS = 150, 10
# A kubelet and an agent each write their node's status every five minutes.
HEARTBEAT_SECONDS = 150
# Two of the controller's saves.
LEAST_SECONDS = 120
AUDITED_AT = "gpuwarden_fleet_audit_timestamp_seconds"


def report(plane: ControlPlane, number: int, status: str) -> float:
    """Writes GPUHealthy in the agent's place. Returns when that was sent."""
    now, sent = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}", time.monotonic()
    reason = "Healthy" if status == "True" else "Xid"
    condition = {"type": "GPUHealthy", "status": status, "reason": reason, "lastHeartbeatTime": now}
    path = f"{NODES}/{node_name(number)}/status"
    records = {
        INVENTORY_ANNOTATION: inventory(number),
        FAULTS_ANNOTATION: faults(number, now) if status == "False" else None,
    }
    patch = {"metadata": {"annotations": records}, "status": {"conditions": [condition]}}
    plane.admin.patch(path, patch, PatchType.STRATEGIC)
    return sent


def beat(plane: ControlPlane, count: int, status: str, done: threading.Event, sent: list[float]) -> None:
    """As often as the whole fleet would, and never on one of the first nodes to fail."""
    started = time.monotonic()
    for turn, number in enumerate(itertools.cycle(range(FAILURES, count))):
        if done.wait(started + turn * HEARTBEAT_SECONDS / count - time.monotonic()):
            return
        sent.append(report(plane, number, status))


def next_audit(controller: LocalController) -> None:
    last = controller.metric(AUDITED_AT)
    wait_until(lambda: controller.metric(AUDITED_AT) not in (None, last), "an audit", 900, interval=10)


def show_cpu(controller: LocalController, count: int, status: str, what: str) -> None:
    """From the end of one audit to the end of another, so that audits count in full, and so do saves."""
    pid, done, beats = controller.process.pid, threading.Event(), list[float]()
    heart = supervise("heartbeats", lambda: beat(controller.plane, count, status, done, beats), done.set)
    next_audit(controller)
    cpu, started, before = cpu_seconds(pid), time.monotonic(), len(beats)
    while (seconds := time.monotonic() - started) < LEAST_SECONDS:
        next_audit(controller)
    share, rate = (cpu_seconds(pid) - cpu) / seconds, (len(beats) - before) / seconds
    show(
        f"CPU {what}, with {rate:.0f} heartbeats a second for {seconds:.0f} s",
        f"{share:.1%} of a core",
        "at most 10%",
    )
    done.set()
    heart.join()


def report_all(plane: ControlPlane, numbers: range, status: str) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: report(plane, number, status), numbers))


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
@click.option("--all-fail", is_flag=True, help="At the end every node fails.")
def main(count: int, all_fail: bool) -> None:
    values = enforcing(quarantine={"afterSeconds": AFTER_SECONDS, "maxNodes": FAILURES})
    with ControlPlane() as plane, installed_operator(plane, {}):
        fill(plane, count)
        report_all(plane, range(count), "True")
        controller = LocalController(plane, values)
        episodes, bare = fill_history(plane, count), statistics.median(bare_read(plane)[0] for _ in range(5))
        started = time.monotonic()
        controller.start()
        with controller.process:
            pid = controller.process.pid
            controller.wait_until_leading(900)
            fleet = f"{count} nodes, {8 * count} pods and {episodes} episodes"
            seconds = time.monotonic() - started
            show(f"start, {fleet}", f"{seconds:.1f} s, {seconds / bare:.2f} bare reads", "at most 1.8")
            show_cpu(controller, count, "True", "of a healthy fleet")

            delays = delays_of_closing(plane)
            ninetieth = statistics.quantiles(delays, n=10)[8]
            show(
                f"{FAILURES} failures at once, closed after afterSeconds",
                f"p90 {ninetieth:.1f} s, the last {max(delays):.1f} s",
                "all within 10 s",
            )
            show_cpu(controller, count, "True", f"with those {FAILURES} closed")
            show("peak resident memory", f"{peak_mib(pid):.0f} MiB", "at most 200 MiB")
            if all_fail:
                report_all(plane, range(FAILURES, count), "False")
                lost = partial(controller.metric, "gpuwarden_fleet_gpus_lost", cause="failed")
                wait_until(lambda: lost() == count, "every failure to be seen", 900, interval=3)
                show_cpu(controller, count, "False", "with every node failed")
                show("peak resident memory by then", f"{peak_mib(pid):.0f} MiB", "none")
            maps = plane.admin.items("/api/v1/namespaces/gpuwarden/configmaps")
            sizes = [len(each["data"]["content"]) for each in maps]
            failed = controller.metric("gpuwarden_controller_history_saves_total", result="failed")
            show("the history", f"{len(sizes)} ConfigMaps, {sum(sizes) / 2**20:.1f} MiB", "at most 47")
            show("failed saves", f"{failed:.0f}", "0")


if __name__ == "__main__":
    main()
