"""The controller's metrics. No label names a node, and every series starts at 0."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric

from gpuconfig.outcomes import Severity
from gpuconfig.rules import RULES
from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import Mode
from gpulabels.controller import HARD, QUARANTINE_TAINT, SOFT, STARTUP_TAINT
from gpulabels.managers import Pause
from gpulabels.upgrade import UPGRADE_STATES
from gpuwarden.audit.finding import Problem
from gpuwarden.controller.features.quarantine import most_closed
from gpuwarden.controller.plan import Plan, Situation
from gpuwarden.controller.steps import ActKind, Feature, Now, Wait
from gpuwarden.controller.writer import WriteResult
from gpuwarden.fleet.node_state import NodeState
from gpuwarden.fleet.quarantine import CORDON, closed_by
from gpuwarden.fleet.tolerations import intolerant
from gpuwarden.objects.taints import Taint
from kubeio.objects import Json

_AGES = {"under-5m": 300, "5m-30m": 1800, "30m-2h": 7200, "over-2h": math.inf}
_CAUSES = ("failed", "paused", "upgrading", "cordoned")
_TAINTS = {"quarantine": QUARANTINE_TAINT, "startup": STARTUP_TAINT}


class Metrics:
    def __init__(self, config: Config) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self._of_plan: Sequence[Metric] = ()
        self._of_audit: Sequence[Metric] = ()
        self.leader = prometheus.Gauge("gpuwarden_controller_leader", "1 while it leads", registry=registry)
        self.synced = prometheus.Gauge(
            "gpuwarden_controller_synced", "1 while it leads and every watch is whole", registry=registry
        )
        self._actions = prometheus.Counter(
            "gpuwarden_controller_actions", "Acts on nodes", ["action", "result"], registry=registry
        )
        for action, result in product(ActKind, WriteResult):
            self._actions.labels(action.label, result)
        modes = prometheus.Gauge(
            "gpuwarden_controller_mode", "1 for the mode in force", ["feature", "mode"], registry=registry
        )
        for feature, mode in product(Feature, Mode):
            modes.labels(feature, mode).set(feature.mode(config) is mode)
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """One that does not see the fleet says nothing of it, rather than something old."""
        if of_plan := self._of_plan:
            yield from (*of_plan, *self._of_audit)

    def count(self, action: ActKind, result: WriteResult) -> None:
        self._actions.labels(action.label, result).inc()

    def show_nothing(self) -> None:
        self._of_plan = ()

    def show_plan(self, situation: Situation, plan: Plan, now: Now) -> None:
        fleet, sightings = situation.fleet, situation.sightings
        closed = Counter(closed_by(seen.node) for seen in sightings)
        waiting = Counter(wait.label for wait, _ in {(note.wait, note.node.name) for note in plan.notes})
        ages = Counter(
            (pause.name.lower(), next(name for name, end in _AGES.items() if now.steady - each.since < end))
            for seen in sightings
            for pause, each in seen.pauses.items()
        )
        blocked = {
            name: len(intolerant(fleet.daemon_sets, Taint(key, "", HARD))) for name, key in _TAINTS.items()
        }
        limit = most_closed(fleet.config.controller.quarantine, situation.gpu_nodes)
        managers, waits = [pause.name.lower() for pause in Pause], [wait.label for wait in Wait]
        self._of_plan = [
            _gauge("controller_closed_nodes", "Nodes that it has closed", closed, by=(HARD, SOFT, CORDON)),
            _single("controller_max_nodes", "How many nodes it may close", limit),
            _gauge("controller_waiting_nodes", "Nodes on which it does not act yet", waiting, reason=waits),
            _gauge(
                "controller_pauses", "Pauses, by the time since first seen", ages, manager=managers, age=_AGES
            ),
            _gauge(
                "controller_intolerant_daemonsets",
                "Of the operator's, for our taints",
                blocked,
                taint=_TAINTS,
            ),
        ]

    def show_audit(self, status: Json, problems: list[Problem]) -> None:
        total = status["total"]
        findings = Counter((each.rule, each.severity) for each in problems)
        rules = [name for name, rule in RULES.items() if rule.severity]
        severities = (Severity.FAULT, Severity.WARNING)
        self._of_audit = [
            _single("fleet_gpus_present", "Physical GPUs", total["gpusPresent"]),
            _single("fleet_gpus_on_offer", "Physical GPUs that a new pod can get", total["gpusOnOffer"]),
            _gauge("fleet_nodes", "GPU nodes, each in one state", total["states"], state=NodeState),
            _gauge("fleet_nodes_out_of_service", "A node can have several causes", total, cause=_CAUSES),
            _gauge(
                "fleet_upgrade_nodes",
                "Nodes by driver upgrade state",
                status["upgrade"],
                state=UPGRADE_STATES,
            ),
            _gauge("fleet_findings", "What the audit finds", findings, rule=rules, severity=severities),
            _single("fleet_unchecked", "What the audit could not check", len(status["notChecked"])),
            _single("fleet_audit_timestamp_seconds", "When the last audit ended", time.time()),
        ]


def _single(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"gpuwarden_{name}", meaning, value)


def _gauge(name: str, meaning: str, counts: Mapping[Any, int], **labels: Iterable[str]) -> Metric:
    family = GaugeMetricFamily(f"gpuwarden_{name}", meaning, labels=list(labels))
    for values in product(*labels.values()):
        family.add_metric(list(map(str, values)), counts.get(values if len(values) > 1 else values[0], 0))
    return family
