"""GPUs that fail and recover, and the people who taint or cordon a node just as the controller acts on it."""

import itertools
import random
import sched
import threading
from collections import Counter
from datetime import UTC, datetime

from dev.control_plane import NODES
from dev.soak.nodes import CORDON, marks_on, taint
from dev.soak.traffic import Traffic
from kubeio.client import PatchType
from kubeio.objects import Json
from kubeio.updates import update_locked

_INTERVAL = 2.0
# What a node's agent reports, one after the other. Only `False` may close the node.
_COURSES = (("False",), ("False", "True"), ("Unknown",))
_FEWEST_OF_A_COURSE = 4
_REASONS = {"True": "Healthy", "False": "Xid", "Unknown": "DriverNotReady"}


class Gpus:
    def __init__(self, traffic: Traffic, controller_waits: float) -> None:
        self._traffic, self._admin, self._wait = traffic, traffic.plane.admin, controller_waits
        self._chance, self._due = random.Random(0), sched.scheduler()
        self.reports: dict[str, list[str]] = {}
        """Each node's, in order."""
        self.marks: set[tuple[str, str]] = set()
        """(node, a taint's key or CORDON), as people laid them. Nobody in the soak takes one away."""

    def run(self, stop: threading.Event) -> None:
        self._fail_next(itertools.cycle(_COURSES))
        while not stop.wait(self._due.run(blocking=False)):
            pass

    def has_each_ending(self) -> bool:
        """Several times, as the controller leaves a node alone on which a fragile change is under way."""
        endings = Counter(tuple(each) for each in list(self.reports.values()))
        return all(endings[course] >= _FEWEST_OF_A_COURSE for course in _COURSES)

    def _fail_next(self, courses: "itertools.cycle[tuple[str, ...]]") -> None:
        """It takes a node on which writers are racing, so the controller's locked writes meet theirs."""
        self._due.enter(_INTERVAL, 0, self._fail_next, (courses,))
        if not (spared := [each.node for each in self._traffic.races[-40:] if each.node not in self.reports]):
            return
        node = self._chance.choice(spared)
        self.reports[node] = []
        for turn, status in enumerate(next(courses)):
            self._due.enter(3 * turn * self._wait, 0, self._report, (node, status))

    def renew_heartbeat(self, node: str) -> None:
        """As a live agent does. A controller that has listed anew reopens no node until it has seen one."""
        for status in self.reports[node][-1:]:
            self._write_health(node, status)

    def _write_health(self, node: str, status: str) -> None:
        now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        health = {
            "type": "GPUHealthy",
            "status": status,
            "reason": _REASONS[status],
            "lastHeartbeatTime": now,
        }
        patch, path = {"status": {"conditions": [health]}}, f"{NODES}/{node}/status"
        self._traffic.patiently(lambda: self._admin.patch(path, patch, PatchType.STRATEGIC))

    def _report(self, node: str, status: str) -> None:
        self._write_health(node, status)
        self.reports[node].append(status)
        mark = self._chance.choice((CORDON, f"example.com/repair-{len(self.reports[node])}"))
        self._due.enter(self._wait + self._chance.uniform(0, 0.3), 0, self._mark, (node, mark))

    def _mark(self, node: str, mark: str) -> None:
        def plan(live: Json) -> Json | None:
            if mark in marks_on(live):
                return None
            taints = [*live["spec"].get("taints", ()), taint(mark)]
            return {"spec": {"unschedulable": True} if mark == CORDON else {"taints": taints}}

        self._traffic.patiently(lambda: update_locked(self._admin, f"{NODES}/{node}", plan))
        self.marks.add((node, mark))
