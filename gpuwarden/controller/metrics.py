"""The controller's metrics. Every series starts at 0, unless its labels have no closed set of values."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from itertools import product
from typing import Any

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily, Metric

from gpuconfig.outcomes import Severity
from gpuconfig.rules import RULES
from gpuconfig.settings.config import Config
from gpuconfig.settings.controller import Mode
from gpulabels.upgrade import UPGRADE_STATES
from gpuwarden.audit.run import Audit
from gpuwarden.controller.feature import Gauge, Situation
from gpuwarden.controller.features import FEATURES
from gpuwarden.controller.plan import COMMON_WAITS, Plan
from gpuwarden.controller.steps import ActKind
from gpuwarden.controller.writer import WriteResult
from gpuwarden.fleet.node_state import NodeState
from gpuwarden.views.status import status_of

_CAUSES = ("failed", "paused", "upgrading", "cordoned")


class Metrics:
    def __init__(self, config: Config) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        self._of_plan: Sequence[Gauge] = ()
        self._of_audit: Sequence[Gauge] = ()
        self.leader = prometheus.Gauge(
            "gpuwarden_controller_leader", "1 while it holds the Lease", registry=registry
        )
        self.synced = prometheus.Gauge(
            "gpuwarden_controller_synced", "1 while it leads and every watch is whole", registry=registry
        )
        self._actions = prometheus.Counter(
            "gpuwarden_controller_actions",
            "Acts on nodes that were written, only reported, lost to a conflict, or failed",
            ["action", "result"],
            registry=registry,
        )
        for action, result in product((kind for each in FEATURES for kind in each.acts), WriteResult):
            self._actions.labels(action.label, result)
        modes = prometheus.Gauge(
            "gpuwarden_controller_mode", "1 for the mode in force", ["feature", "mode"], registry=registry
        )
        for feature, mode in product((each for each in FEATURES if each.acts), Mode):
            modes.labels(feature.name, mode).set(config.mode_of(feature.name) is mode)
        build = prometheus.Info("gpuwarden_build", "1 for the running version.", registry=registry)
        build.info({"component": "controller", "version": version("gpuwarden")})
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """One that does not see the fleet says nothing of it, rather than something old."""
        if of_plan := self._of_plan:
            yield from map(_family, (*of_plan, *self._of_audit))

    def count(self, action: ActKind, result: WriteResult) -> None:
        self._actions.labels(action.label, result).inc()

    def show_nothing(self) -> None:
        self._of_plan = ()

    def show_plan(self, situation: Situation, plan: Plan) -> None:
        waiting = Counter(wait.label for wait, _ in {(note.wait, note.node.name) for note in plan.notes})
        waits = [wait.label for each in (COMMON_WAITS, *(each.waits for each in FEATURES)) for wait in each]
        self._of_plan = [
            Gauge(
                "controller_waiting_nodes",
                "Nodes on which it does not act yet. fragile-change is a vGPU or CC change",
                waiting,
                {"reason": waits},
            ),
            *(gauge for feature in FEATURES for gauge in feature.gauges(situation)),
        ]

    def show_audit(self, audit: Audit) -> None:
        status = status_of(audit)
        total, findings = status["total"], Counter((each.rule, each.severity) for each in audit.findings)
        rules = [name for name, rule in RULES.items() if rule.severity]
        by_rule: dict[str, Sequence[str]] = {"rule": rules, "severity": [Severity.FAULT, Severity.WARNING]}
        self._of_audit = [
            Gauge("fleet_gpus_present", "Physical GPUs", total["gpusPresent"]),
            Gauge(
                "fleet_gpus_on_offer",
                "Physical GPUs that open nodes offer, in use or not",
                total["gpusOnOffer"],
            ),
            Gauge(
                "fleet_nodes",
                "GPU nodes, each in one of the states of `gpuwarden status`",
                total["states"],
                {"state": list(NodeState)},
            ),
            Gauge(
                "fleet_nodes_out_of_service",
                "Nodes out of service. One can count under several causes",
                total,
                {"cause": _CAUSES},
            ),
            Gauge(
                "fleet_upgrade_nodes",
                "Nodes by driver upgrade state",
                status["upgrade"],
                {"state": UPGRADE_STATES},
            ),
            Gauge("fleet_findings", "What the audit finds", findings, by_rule),
            Gauge("fleet_unchecked", "How many things the audit could not check", len(audit.not_checked)),
            Gauge("fleet_audit_timestamp_seconds", "When the last audit ended", time.time()),
        ]


def _family(gauge: Gauge) -> Metric:
    family = GaugeMetricFamily(f"gpuwarden_{gauge.name}", gauge.meaning, labels=list(gauge.labels))
    counts: Mapping[Any, float] = gauge.counts if isinstance(gauge.counts, Mapping) else {(): gauge.counts}
    for values in product(*gauge.labels.values()) if all(gauge.labels.values()) else counts:
        count = counts.get(values[0] if len(values) == 1 else values, 0)
        family.add_metric(list(map(str, values)), count)
    return family
