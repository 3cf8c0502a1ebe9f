"""Memory, CPU and answer times of the agent with 8 GPUs, at its default interval, over the stand-in for NVML.

The stand-in answers at once, so the time that a real driver spends in a call is not in these figures.
"""

import socket
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from dev.agent import LocalAgent, agent_account
from dev.bench.stopwatch import seconds_until, show, show_times
from dev.control_plane import NODES, ControlPlane
from dev.nvml import Mig, h100s

_INTERVAL = 30
_PROBES = 3
_STORM_SECONDS = 10
_LAYOUTS = {"8 GPUs": h100s(8), "8 GPUs, 56 MIG instances": h100s(8, mig=1, instances=[Mig()] * 7)}
_GET = b"GET /verdict HTTP/1.1\r\nHost: agent\r\n"
_BAD_REQUESTS = (
    b"",
    _GET,
    b"\xff\xfe",
    _GET + b"Content-Length: 9\r\n\r\nabc",
    _GET + b"Content-Length: 100000\r\n\r\n" + b"[" * 100_000,
    _GET + b"Content-Length: 20971520\r\n\r\n" + b"x" * 20 * 2**20,
    _GET + b"X: " + b"x" * 20 * 2**20,
)


def _seconds_to_answer(port: int, request: bytes, status: bytes) -> float:
    started = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
        client.sendall(request)
        client.shutdown(socket.SHUT_WR)
        if not (head := client.recv(12)).startswith(b"HTTP/1.1 " + status):
            raise RuntimeError(f"{request[:60]!r} was answered with {head!r}")
    return time.perf_counter() - started


def _time_the_port(port: int) -> None:
    show_times("a bad request", [_seconds_to_answer(port, bad, b"4") for bad in _BAD_REQUESTS], "within 1 s")
    with ExitStack() as stack:
        for start in [b""] * 50 + [_GET] * 25 + [_GET + b"Content-Length: 9\r\n\r\n"] * 25:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(start)
        times = [_seconds_to_answer(port, _GET + b"\r\n", b"200") for _ in range(20)]
    show_times("/verdict beside 50 silent and 50 stalled clients", times, "within 1 s")


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


def _time_xids(agent: LocalAgent) -> None:
    gpus, process = h100s(8), psutil.Process(agent.process.pid)
    times = [
        seconds_until(
            lambda index=index: f"GPU {index} (" in agent.verdict()["message"],  # type: ignore[misc]
            partial(agent.nvml.xid, gpus[index], 120),
        )
        for index in range(4)
    ]
    show_times("an Xid to /verdict", times, "within 2 s")
    # No kubelet listens, but the question loads its client.
    if "the kubelet did not say" not in agent.get("/verdict?namespace=jobs&pod=train"):
        raise RuntimeError("the agent did not try the kubelet")
    time.sleep(3)

    before, version = _cpu_seconds(process), agent.node()["metadata"]["resourceVersion"]
    resident, started = process.memory_info().rss / 2**20, time.monotonic()
    for tenth in range(1, 10 * _STORM_SECONDS + 1):
        agent.nvml.log(*(f"NVRM: Xid (PCI:0000:10:00): 120, pid={pid}, Timeout" for pid in range(1000)))
        time.sleep(max(0, started + tenth / 10 - time.monotonic()))
    counted = f'xid="xid-120"}} {10_000 * _STORM_SECONDS + 1}'
    agent.process.wait_until(lambda: counted in agent.get("/metrics"), "the storm to be read")
    share = (_cpu_seconds(process) - before) / (time.monotonic() - started)
    if agent.node()["metadata"]["resourceVersion"] != version:
        raise RuntimeError("a repeated Xid made the agent write")
    sizes = f"{resident:.0f} MiB; {process.memory_info().rss / 2**20:.0f} MiB"
    show("failed, with the kubelet's client: resident before; after a storm", sizes, "at most 80 MiB")
    show("CPU in a storm of 10,000 Xids a second", f"{share:.0%} of a core", "no write")


def main() -> None:
    with ControlPlane() as plane, ExitStack() as stack:
        account = agent_account(plane)
        agents = {}
        for name, gpus in _LAYOUTS.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            agents[name] = agent = stack.enter_context(LocalAgent(plane, account, folder))
            agent.nvml.write(gpus)
            agent.start("--publish-gfd-labels", "--mig-strategy=mixed")
            agent.wait_for("True")
        time.sleep(_INTERVAL / 6)  # So that the window holds whole probes, and ends between two.

        processes = {name: psutil.Process(agent.process.pid) for name, agent in agents.items()}
        before = {name: _cpu_seconds(process) for name, process in processes.items()}
        started = time.monotonic()
        for beat in range(_PROBES * _INTERVAL // 10):
            for agent in agents.values():  # A kubelet's status and liveness probe, and a scrape.
                ready = {"type": "Ready", "status": "True", "message": f"beat {beat}"}
                conditions = [ready, agent.condition(), agent.condition("GPUOperandsStuck")]
                plane.admin.patch(f"{NODES}/{agent.node_name}/status", {"status": {"conditions": conditions}})
                agent.get("/healthz")
                agent.get("/metrics")
            time.sleep(max(0, started + 10 * (beat + 1) - time.monotonic()))
        elapsed = time.monotonic() - started

        for name, agent in agents.items():
            process, probes = processes[name], len(agent.nvml.sessions()) - 1
            if probes != _PROBES or process.children():
                raise RuntimeError(f"expected {_PROBES} whole probes in the window, and saw {probes}")
            share = (_cpu_seconds(process) - before[name]) / elapsed
            resident = process.memory_info().rss / 2**20
            show(f"{name}: resident between probes", f"{resident:.0f} MiB", "at most 80 MiB")
            show(f"{name}: CPU, probes included", f"{share:.2%} of a core over {elapsed:.0f} s", "at most 1%")
        _time_the_port(agent.port)
        _time_xids(agent)


if __name__ == "__main__":
    main()
