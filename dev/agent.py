"""A real `gpuwarden-agent run` on loopback, over the stand-in for NVML."""

import json
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

from dev.control_plane import NODES, ControlPlane
from dev.nvml import StandIn
from dev.processes import Process, free_port
from dev.tools import own_command
from kubeio.objects import Json

# All that the agent needs, as docs/reference/rights.md lists it.
AGENT_RULES: list[Json] = [
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["list", "watch"]},
    {"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]},
    {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
]
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def agent_account(plane: ControlPlane) -> Path:
    return plane.service_account("gpuwarden-dev", "agent", AGENT_RULES)


class LocalAgent:
    """A context manager with a node of its own. Write the GPUs to `nvml`, then `start`."""

    def __init__(
        self, plane: ControlPlane, kubeconfig: Path, folder: Path, labels: Mapping[str, str] | None = None
    ) -> None:
        self.plane = plane
        self.kubeconfig = kubeconfig
        self.folder = folder
        self.node_name = plane.create_node(labels)
        self.nvml = StandIn(folder / "driver")
        self.kubelet_socket = folder / "kubelet.sock"
        self._running: Process | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.plane.admin.delete(f"{NODES}/{self.node_name}")

    @property
    def process(self) -> Process:
        assert self._running, "the agent is not running"
        return self._running

    def start(self, *flags: str, **variables: str) -> None:
        self.stop()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        places = [f"--state-dir={self.folder / 'state'}", f"--validations-dir={self.folder / 'validations'}"]
        places.append(f"--pod-resources-socket={self.kubelet_socket}")
        command = [str(own_command("gpuwarden-agent")), "run", "--host=127.0.0.1", f"--port={self.port}"]
        env = {"NODE_NAME": self.node_name, "KUBECONFIG": str(self.kubeconfig), **variables}
        self._running = Process([*command, *places, *self.nvml.flags, *flags], self.folder / "agent.log", env)
        self._running.wait_until(self._answers, "the agent to answer")

    def stop(self) -> None:
        if self._running:
            self._running.kill()
            self._running = None

    def _answers(self) -> bool:
        with suppress(OSError):
            return bool(self.get("/healthz"))
        return False

    def get(self, path: str) -> str:
        with _DIRECT.open(self.url + path, timeout=30) as response:
            return str(response.read().decode())

    def verdict(self) -> Json:
        return dict(json.loads(self.get("/verdict")))

    def node(self) -> Json:
        return self.plane.admin.get(f"{NODES}/{self.node_name}")

    def condition(self, kind: str = "GPUHealthy") -> Json:
        conditions = self.node()["status"].get("conditions", ())
        return next((condition for condition in conditions if condition["type"] == kind), {})

    def wait_for(self, status: str, reason: str | None = None, kind: str = "GPUHealthy") -> Json:
        """The condition, once it has this status, and this reason if one is given."""

        def reached() -> Json | None:
            condition = self.condition(kind)
            found = condition.get("status") == status and reason in (None, condition.get("reason"))
            return condition if found else None

        return self.process.wait_until(reached, f"{kind} to be {status} {reason or ''}", timeout=60)

    def events(self) -> list[Json]:
        selector = {"fieldSelector": f"involvedObject.name={self.node_name}"}
        return list(self.plane.admin.items("/api/v1/namespaces/default/events", selector))
