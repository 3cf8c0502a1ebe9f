"""Runs the audit over what the watches hold, in its own thread and on its own slow cycle."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import Mode
from gpuwarden.audit.finding import Check, Problem
from gpuwarden.audit.run import FLEET_CHECKS, find_problems
from gpuwarden.controller.cache import AGENTS, Cache
from gpuwarden.controller.steps import Feature
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.objects.kinds import Resource
from gpuwarden.objects.pod import Workload
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.injection_facts import InjectionFacts
from gpuwarden.sources.reader import MOST_NODES_ASKED_SINGLY, Survey
from gpuwarden.views.status import status_of
from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.objects import Json

log = logging.getLogger(__name__)

_SHORTEST_REST = 15.0
# Graces run out with no change to any object.
_LONGEST_REST = 300.0
_SHARE_OF_A_CORE = 0.03

Records = Mapping[Resource, Sequence[Any]]


class _Watched(Fleet):
    """What no decision needs is not watched, and is read when a check asks: templates, budgets and jobs."""

    def __init__(self, records: Records, config: Config, client: Client) -> None:
        super().__init__(records, config)
        self._rest = Survey(ClusterSource(client, may_lag=True), config)
        self._rest.unchecked = self.unchecked

    def records(self, resource: Resource) -> Sequence[Any] | None:
        watched = super().records(resource)
        return self._rest.records_in(resource, None) if watched is None else watched

    def workloads_on(self, names: set[str]) -> dict[str, list[Workload]] | None:
        """Never with one list of every pod in the cluster."""
        if len(names) > MOST_NODES_ASKED_SINGLY:
            self.could_not_check("the jobs on some nodes", f"{len(names)} nodes are too many to ask about")
        return self._rest.workloads_on(set(islice(sorted(names), MOST_NODES_ASKED_SINGLY)))

    @cached_property
    def injection_facts(self) -> InjectionFacts:
        return InjectionFacts(self.config if "injection" in self.config.model_fields_set else None)

    @cached_property
    def has_agents(self) -> bool:
        return bool(super().records(AGENTS)) or any(node.conditions for node in self.nodes)

    @cached_property
    def opens_new_nodes(self) -> bool | None:
        return Feature.STARTUP.mode(self.config) is Mode.ENFORCE


class StandingAudit:
    def __init__(
        self, client: Client, config: Config, publish: Callable[[Json, list[Problem]], None]
    ) -> None:
        self._client, self._config, self._publish = client, config, publish
        self._work: SimpleQueue[Records] = SimpleQueue()
        self._audited, self._not_before, self._not_after = -1, 0.0, 0.0
        self._is_idle = True
        self.calm = threading.Event()
        """Cleared while nodes are written. Threads share one interpreter, so the audit then stands back."""
        self.calm.set()

    def offer(self, memory: Cache) -> None:
        """Starts an audit if one is due. Call it from the thread that owns the memory."""
        now = time.monotonic()
        is_due = now >= self._not_before and (memory.changes != self._audited or now >= self._not_after)
        if self._is_idle and is_due:
            self._is_idle, self._audited = False, memory.changes
            self._work.put(memory.snapshot())

    def run(self) -> None:
        while True:
            cost = self._audit(self._work.get())
            self._not_before = time.monotonic() + max(_SHORTEST_REST, cost / _SHARE_OF_A_CORE)
            self._not_after, self._is_idle = time.monotonic() + _LONGEST_REST, True

    def _audit(self, records: Records) -> float:
        """Returns the CPU time that it took."""
        started = time.thread_time()
        try:
            fleet = _Watched(records, self._config, self._client)
            problems = find_problems(fleet, [partial(self._when_calm, check) for check in FLEET_CHECKS])
            self.calm.wait()
            self._publish(status_of(fleet, problems), problems)
        except KubeError as error:
            log.warning("the audit could not finish", extra={"cause": str(error)})
        except Exception:
            # One odd object must not take down the part that closes nodes. An alert watches the audit's age.
            log.exception("the audit broke")
        return time.thread_time() - started

    def _when_calm(self, check: Check, fleet: Fleet) -> Iterator[Problem]:
        self.calm.wait()
        yield from check(fleet)
