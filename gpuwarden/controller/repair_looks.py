"""The thread that reads what no watch brings of a node in repair: its pods, and the history of its cards."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime

from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import Mode
from gpulabels.agent import FAILURE_LABEL
from gpulabels.repair import RepairStage
from gpuwarden.controller.recording.holders import AgentPort
from gpuwarden.journal.blame import Replacement
from gpuwarden.journal.failures import is_of_the_node
from gpuwarden.objects.agent_record import faults_on
from gpuwarden.objects.kinds import PODS
from gpuwarden.objects.node import Node
from gpuwarden.objects.occupant import Occupant
from gpuwarden.repair.moves import Look
from gpuwarden.repair.record import repair_on
from gpuwarden.repair.stages import is_up_for_repair
from gpuwarden.sources.cluster import ClusterSource
from kubeio.client import Client
from kubeio.errors import KubeError
from kubeio.logs import shorten
from kubeio.objects import Json, dig

log = logging.getLogger(__name__)

_TICK = 0.25
_HELD_EVERY, _ENFORCED_EVERY, _REPORTED_EVERY = 0.5, 1.0, 30.0
_SHARE_OF_A_CORE = 0.02
_VERDICT_LASTS = 60.0
_TIMEOUT = 10.0
_HELD = (RepairStage.EMPTY, RepairStage.ASKED)

Verdicts = Callable[[Node, datetime], Mapping[str, Replacement] | None]
"""Which of a node's failed cards to replace, by UUID. None until the history has this failure."""


class RepairLooks:
    def __init__(self, client: Client, config: Config, namespace: str, verdicts: Verdicts) -> None:
        self._source = ClusterSource(client.with_timeout(_TIMEOUT), may_lag=True)
        self._namespace, self._verdicts = namespace, verdicts
        self._mode = config.mode_of("repair")
        self._traces = "failed" in config.controller.repair.evict
        self._wanted: Sequence[Node] = ()
        self._looks: dict[str, Look] = {}
        self._due: dict[str, float] = {}
        self._why_replace: dict[str, tuple[str, float, str]] = {}

    def latest(self) -> Mapping[str, Look]:
        return dict(self._looks)

    def want(self, nodes: Iterable[Node]) -> None:
        """Takes every node in trouble. Call it from the loop's thread."""
        self._wanted = [] if self._mode is Mode.OFF else list(filter(_needs_look, nodes))
        for name in {*self._looks.copy(), *self._due.copy()} - {node.name for node in self._wanted}:
            for kept in (self._looks, self._due, self._why_replace):
                kept.pop(name, None)

    def watch_held(self) -> None:
        """In a thread of its own, so that nothing delays the sight of a pod that arrives under a request."""
        while True:
            for node in filter(_is_held, self._wanted):
                self._try_to_look(node)
            time.sleep(_HELD_EVERY)

    def watch_others(self, calm: threading.Event) -> None:
        every = _ENFORCED_EVERY if self._mode is Mode.ENFORCE else _REPORTED_EVERY
        while True:
            calm.wait()
            others = (node for node in self._wanted if not _is_held(node))
            node = min(others, key=lambda each: self._due.get(each.name, -math.inf), default=None)
            if node is None or self._due.get(node.name, -math.inf) > time.monotonic():
                time.sleep(_TICK)
                continue
            started, is_first = time.thread_time(), node.name not in self._due
            self._due[node.name] = time.monotonic() + every
            self._try_to_look(node)
            time.sleep(min(1.0, (time.thread_time() - started) / _SHARE_OF_A_CORE) / (5 if is_first else 1))

    def _try_to_look(self, node: Node) -> None:
        try:
            self._looks[node.name] = self._look(node)
            return
        except KubeError as error:
            if node.name in self._looks:
                log.warning("cannot read a node's pods", extra={"node": node.name, "cause": str(error)})
        except Exception:
            # One odd pod must not take down the part that closes nodes.
            log.exception("cannot look at a node in repair", extra={"node": node.name})
        self._looks.pop(node.name, None)

    def _look(self, node: Node) -> Look:
        failure = node.all_labels.get(FAILURE_LABEL, "")
        why_replace = self._verdict(node, failure)
        pods = list(self._source.items(PODS, fields=f"spec.nodeName={node.name}"))
        occupants = list(filter(None, map(Occupant.of, pods)))
        traced = self._traced(node, pods, occupants) if self._traces and not _is_held(node) else ()
        return Look(node.uid, failure, occupants, traced, why_replace)

    def _verdict(self, node: Node, failure: str) -> str | None:
        of, until, why = self._why_replace.get(node.name, ("", -math.inf, ""))
        if of != failure or time.monotonic() >= until:
            if (cards := self._verdicts(node, datetime.now(UTC))) is None:
                return None
            why = next(
                (f"its card {shorten(uuid)} is to be replaced: {it}" for uuid, it in cards.items()), ""
            )
            self._why_replace[node.name] = failure, time.monotonic() + _VERDICT_LASTS, why
        return why

    def _traced(self, node: Node, pods: Sequence[Json], occupants: Sequence[Occupant]) -> set[str]:
        failed = {each.address for each in faults_on(node) if each.address and not is_of_the_node(each)}
        with_gpus = {each.uid for each in occupants if each.gpu_sign and failed}
        agent = AgentPort(node.name, pods, self._namespace)
        return {
            uid
            for pod in pods
            if (uid := dig(pod, "metadata", "uid")) in with_gpus and failed & set(agent.gpus_of(pod) or ())
        }


def _needs_look(node: Node) -> bool:
    record = repair_on(node)
    return record.stage in (RepairStage.CLOSED, *_HELD) if record else is_up_for_repair(node)


def _is_held(node: Node) -> bool:
    return (record := repair_on(node)) is not None and record.stage in _HELD
