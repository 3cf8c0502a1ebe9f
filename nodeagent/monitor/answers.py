"""What the agent's port says: its own liveness, its metrics, and the verdict for a node or for one pod."""

import json
import threading
import time
from collections.abc import Mapping

from prometheus_client import CONTENT_TYPE_LATEST

from kubeio.objects import Json
from nodeagent.gpus.signals import GpuVerdict
from nodeagent.monitor.clock import SteadyClock
from nodeagent.monitor.devices import clearance
from nodeagent.monitor.http import HttpAnswer, Queries, Routes
from nodeagent.monitor.metrics import exposition
from nodeagent.monitor.pod_resources import PodResources, load_client
from nodeagent.monitor.state import AgentState

# Well above a pass in which every request runs into its timeout.
_WEDGED_SECONDS = 300.0


class Answers:
    def __init__(self, state: AgentState, lock: threading.Lock, clock: SteadyClock) -> None:
        self._state = state
        self._lock = lock
        self._clock = clock
        self._settings = state.settings
        self._pod_resources = PodResources(state.settings.pod_resources_socket)
        self._last_pass = time.monotonic()
        self.routes: Routes = {
            "/healthz": self._healthz,
            "/metrics": self._metrics,
            "/verdict": self._verdict,
        }
        self.queries: Queries = {"/verdict": self._verdict_for_pod}

    def note_pass(self) -> None:
        """The agent's main loop still runs."""
        self._last_pass = time.monotonic()

    def prepare_for_pods(self) -> None:
        """On a busy node, loading the kubelet's client could use up the first pod's time, and so stop it."""
        if self._node_verdict()["verdict"] is GpuVerdict.FAILED:
            load_client()

    def _loop_has_stopped(self) -> bool:
        return time.monotonic() - self._last_pass > _WEDGED_SECONDS

    def _healthz(self) -> HttpAnswer:
        """Not about the GPUs or the API server: a restart would mend neither."""
        if self._loop_has_stopped():
            return HttpAnswer(503, b"the agent's main loop has stopped\n")
        return HttpAnswer(200, b"ok\n")

    def _metrics(self) -> HttpAnswer:
        with self._lock:
            text = exposition(self._state, self._clock.now(), self._clock.skew())
        return HttpAnswer(200, text, CONTENT_TYPE_LATEST)

    def _verdict(self) -> HttpAnswer:
        return _json_answer(self._node_verdict())

    async def _verdict_for_pod(self, query: Mapping[str, str]) -> HttpAnswer:
        """The verdict stays the node's, so a check that knows nothing of `pod` stops as it always did."""
        namespace, name = query.get("namespace"), query.get("pod")
        if not namespace or not name or self._node_verdict()["verdict"] is not GpuVerdict.FAILED:
            return self._verdict()
        may_start, why = await self._clearance(namespace, name)
        pod = {"namespace": namespace, "name": name, "mayStart": may_start, "message": why}
        return _json_answer({**self._node_verdict(), "pod": pod})

    async def _clearance(self, namespace: str, name: str) -> tuple[bool, str]:
        with self._lock:
            if not self._state.sound_gpus:
                return False, "no GPU of the node is known to be sound"
        try:
            devices = await self._pod_resources.devices(namespace, name)
        except OSError as error:
            return False, f"the kubelet did not say which GPUs it holds: {error}"
        with self._lock:
            return clearance(devices, self._state.judge.census, self._state.sound_gpus)

    def _node_verdict(self) -> Json:
        now = self._clock.now()
        with self._lock:
            health, probed_at = self._state.health_at(now), self._state.probed_at
        # A failure stands until it is disproved, so it does not age while a probe hangs or is held.
        if health.verdict is GpuVerdict.FAILED and not self._loop_has_stopped():
            probed_at = now
        return {
            "version": 1,
            "node": self._settings.node_name,
            "verdict": health.verdict,
            "message": health.message,
            "ageSeconds": None if probed_at is None else round(max(0, now - probed_at), 3),
            "intervalSeconds": self._settings.interval,
        }


def _json_answer(body: Json) -> HttpAnswer:
    return HttpAnswer(200, json.dumps(body).encode() + b"\n", "application/json")
