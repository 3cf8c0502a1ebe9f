"""Stands in for every node's kubelet. It runs our pods as local processes, and calls the rest ready."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import urllib3

from dev.control_plane import ControlPlane
from dev.machines import stamp
from dev.playground.gpu_node import GpuNode
from dev.processes import Process, free_port
from dev.tools import own_command
from dev.webhook import unverified_pool
from kubeio.objects import Json

# All agents share this machine's kernel, so each is told its own node's boot id.
_AGENT = """
import os, nodeagent.cli, nodeagent.monitor.clock
nodeagent.monitor.clock.boot_id = lambda: os.environ["BOOT_ID"]
nodeagent.cli.main()
"""
_SERVE, _CONTROLLER, _DOCTOR = (["gpuwarden", each] for each in ("serve", "controller", "doctor"))
_RUN_AGENT = ["gpuwarden-agent", "run"]
_YEAR = 365 * 86400
_GRACE_SECONDS = 5
_SECONDS_BETWEEN_STARTS = 10


@dataclass
class _Container:
    process: Process
    command: list[str]
    port: int
    boot: str
    started: float = field(default_factory=time.monotonic)
    is_ready: bool = False
    kill_at: float | None = None


class Kubelet:
    def __init__(self, plane: ControlPlane, folder: Path, gpu_nodes: Sequence[GpuNode]) -> None:
        self._plane, self._folder = plane, folder
        self._gpu_nodes = {each.name: each for each in gpu_nodes}
        self._containers: dict[str, _Container] = {}
        """By the pod's UID."""
        self._http = unverified_pool()

    def webhook_ports(self) -> list[int]:
        containers = list(self._containers.values())
        return [each.port for each in containers if each.command == _SERVE and each.is_ready]

    def log_of(self, namespace: str, pod: str) -> Path:
        return self._folder / f"{namespace}_{pod}" / "log"

    def stop(self) -> None:
        for each in self._containers.values():
            each.process.kill()

    def step(self, pods: Sequence[Json]) -> None:
        for uid in self._containers.keys() - {each["metadata"]["uid"] for each in pods}:
            self._containers.pop(uid).process.kill()
        for pod in pods:
            if "deletionTimestamp" in pod["metadata"]:
                self._end(pod)
            elif pod["status"]["phase"] in ("Succeeded", "Failed"):
                continue
            elif pod["spec"]["containers"][0].get("command") in (_SERVE, _CONTROLLER, _DOCTOR, _RUN_AGENT):
                self._run(pod)
            else:
                self._report(pod, "Running", is_ready=True)

    def _end(self, pod: Json) -> None:
        container = self._containers.get(pod["metadata"]["uid"])
        if container is None or container.process.popen.poll() is not None:
            self._plane.admin.delete(_path(pod), {"gracePeriodSeconds": 0})
        elif container.kill_at is None:
            container.is_ready, container.kill_at = False, time.monotonic() + _GRACE_SECONDS
            container.process.popen.terminate()
        elif time.monotonic() > container.kill_at:
            container.process.kill()

    def _run(self, pod: Json) -> None:
        uid, node = pod["metadata"]["uid"], self._gpu_nodes.get(pod["spec"]["nodeName"])
        container, boot = self._containers.get(uid), node.boot if node else ""
        if container and container.boot != boot:
            container.process.kill()
        code = container and container.process.popen.poll()
        if code is not None and pod["spec"]["restartPolicy"] == "Never":
            self._report(pod, "Failed" if code else "Succeeded", is_ready=False)
            return
        if container is None or (
            code is not None and time.monotonic() > container.started + _SECONDS_BETWEEN_STARTS
        ):
            container = self._containers[uid] = self._start(pod, node)
        container.is_ready = code is None and (container.is_ready or self._answers(pod, container.port))
        self._report(pod, "Running", container.is_ready)

    def _start(self, pod: Json, node: GpuNode | None) -> _Container:
        """With the pod's arguments, config and account. Later flags replace its address and paths."""
        metadata, spec, port = pod["metadata"], pod["spec"], free_port()
        command, arguments = spec["containers"][0]["command"], spec["containers"][0].get("args", [])
        log = self.log_of(metadata["namespace"], metadata["name"])
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")
        bound = {"boundObjectRef": {"kind": "Pod", "name": metadata["name"]}, "expirationSeconds": _YEAR}
        token = self._plane.token(metadata["namespace"], spec["serviceAccountName"], bound)
        env = {"KUBECONFIG": str(self._plane.write_kubeconfig({"token": token})), "TMPDIR": str(log.parent)}
        program, address = [str(own_command("gpuwarden"))], ["--host=127.0.0.1", f"--port={port}"]
        if command == _RUN_AGENT:
            program = [sys.executable, "-c", _AGENT]
            env |= {"NODE_NAME": spec["nodeName"], "BOOT_ID": node.boot if node else ""}
            arguments = [*arguments, *address, *_host_paths(node.folder if node else log.parent, arguments)]
        elif command != _DOCTOR:
            (config := log.with_name("config.yaml")).write_text(
                metadata["annotations"]["gpuwarden.dev/config"]
            )
            arguments = [*arguments, *address, f"--config={config}"]
        process = Process([*program, command[1], *arguments], log, env)
        return _Container(process, command, port, node.boot if node else "")

    def _answers(self, pod: Json, port: int) -> bool:
        container = pod["spec"]["containers"][0]
        if probe := container.get("readinessProbe") or container.get("startupProbe"):
            url = f"{probe['httpGet']['scheme'].lower()}://127.0.0.1:{port}{probe['httpGet']['path']}"
            with suppress(urllib3.exceptions.HTTPError):
                return self._http.request("GET", url, timeout=1).status == 200
        return False

    def _report(self, pod: Json, phase: str, is_ready: bool) -> None:
        ready = {"type": "Ready", "status": str(is_ready)}
        conditions = pod["status"].get("conditions", ())
        if pod["status"]["phase"] == phase and any(ready.items() <= each.items() for each in conditions):
            return
        now = stamp(datetime.now(UTC))
        code, reason = (1, "Error") if phase == "Failed" else (0, "Completed")
        ended = {"terminated": {"exitCode": code, "reason": reason, "finishedAt": now}}
        state = {"running": {"startedAt": now}} if phase == "Running" else ended
        status = {
            "phase": phase,
            "conditions": [ready | {"lastTransitionTime": now}],
            "initContainerStatuses": _statuses(pod["spec"].get("initContainers", ()), True, ended),
            "containerStatuses": _statuses(pod["spec"]["containers"], is_ready, state),
        }
        self._plane.admin.request(
            "PUT", f"{_path(pod)}/status", body=pod | {"status": pod["status"] | status}
        )


def _path(pod: Json) -> str:
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"])


def _statuses(containers: Sequence[Json], is_ready: bool, state: Json) -> list[Json]:
    return [{"name": each["name"], "ready": is_ready, "state": state} for each in containers]


def _host_paths(root: Path, arguments: Sequence[str]) -> list[str]:
    """So that the agent reads and writes nothing of this machine's."""
    names = ["state-dir", "validations-dir", "pod-resources-socket", "kmsg"]
    names += ["reboot-file"] if any(each.startswith("--reboot-file") for each in arguments) else []
    return [
        f"--driver-root={root}",
        f"--sysfs={root / 'sys'}",
        *(f"--{name}={root / name}" for name in names),
    ]
