"""The page of metrics, from the collectors of a webhook, an agent and a controller that have just started."""

from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from prometheus_client import REGISTRY, Metric

from dev.pages.markdown import code, page, prose, table
from dev.races.controlled import Controlled
from gpuconfig.settings.config import Config
from gpuwarden.audit.run import audit_of
from gpuwarden.controller.metrics import Metrics
from gpuwarden.controller.recording.counters import JournalMetrics
from gpuwarden.controller.recording.meter import CAUSES
from gpuwarden.journal.hours import ON_OFFER
from nodeagent.gpus.gfd import MigStrategy
from nodeagent.monitor import stored
from nodeagent.monitor.metrics import families
from nodeagent.monitor.settings import Settings
from nodeagent.monitor.state import AgentState
from webhook.hooks import build_hooks
from webhook.telemetry import start_series

# Labels whose values depend on the cluster or the release, or have a page of their own.
_UNLISTED = ("pool", "rule", "version")
_SUFFIXES = {"counter": "_total", "info": "_info"}

_OPENING = """
[Monitoring](../guides/monitoring.md) shows how to scrape these, and has the alerts and the dashboard. Where
a label's values are listed, each series that can occur starts at 0, so `increase` sees a thing that has
happened just once. `rule` is the id of [a rule](rules.md).
"""

_WEBHOOK = """
## The webhook

A review in which a rule fires is counted once it is [proven real](../how-it-works/server.md). No label holds
a node's or a user's name; those are in the log.
"""

_AGENT = """
## The agent

A value that is unknown has no sample. While probes are held back, the metrics with a `gpu` label have none.
"""

_CONTROLLER = """
## The controller

Every replica exports these. The counters of GPU time grow only while a replica leads, so sum them over all
replicas. [Records](../how-it-works/records.md) defines their causes.
"""

_LEADER = """
Only the leader exports the rest, and only while it sees the whole fleet. Only `lost_opt_outs` names a node.
"""


def metrics_page() -> str:
    every_replica, leader = _controller()
    return page(
        "Metrics",
        "the collectors of the webhook, the agent and the controller",
        _OPENING,
        *(_WEBHOOK, _table(_webhook())),
        *(_AGENT, _table(_agent())),
        *(_CONTROLLER, _table(every_replica), _LEADER, _table(leader)),
    )


def _webhook() -> Iterable[Metric]:
    # Its modules register their metrics as they are imported.
    import_module("gpuwarden.commands.serve")
    start_series({route: hook.kind for route, hook in build_hooks(Config()).items()})
    return REGISTRY.collect()


def _agent() -> Iterable[Metric]:
    settings = Settings("gpu-1", 30, 1800, 300, 10, False, 300, MigStrategy.NONE, Path(), Path())
    return families(AgentState(settings, stored.Clocks(stored.VERSION)), now=0, skew=0, waiting_pods=0)


def _controller() -> tuple[list[Metric], list[Metric]]:
    config = Config()
    metrics, empty = Metrics(config), Controlled(config)
    journal = JournalMetrics(metrics.registry)
    journal.count("any", ON_OFFER, 0)
    for cause in CAUSES:
        journal.lost_now.labels(cause)
    every_replica, plan = list(metrics.registry.collect()), empty.plan()
    situation = empty.cache.situation(empty.now, empty.keeping, empty.looks)
    metrics.show_plan(situation, plan)
    metrics.show_audit(audit_of(situation.fleet))
    return every_replica, list(metrics.collect())


def _table(metrics: Iterable[Metric]) -> str:
    rows = (
        (
            code(each.name + _SUFFIXES.get(each.type, "")),
            "gauge" if each.type == "info" else each.type,
            _labels(each),
            prose(each.documentation.removesuffix(".")),
        )
        for each in metrics
        if each.name.startswith("gpuwarden_")
    )
    return table(("Metric", "Type", "Labels", "Meaning"), sorted(rows))


def _labels(metric: Metric) -> str:
    # Without samples, only a `*MetricFamily` knows the names of its labels, and it has no public way to tell.
    if not metric.samples and not hasattr(metric, "_labelnames"):
        raise ValueError(f"{metric.name} has no series here, so its labels are unknown")
    values: dict[str, dict[str, None]] = {name: {} for name in getattr(metric, "_labelnames", ())}
    for sample in metric.samples:
        for name, value in sample.labels.items():
            values.setdefault(name, {})[value] = None
    values.pop("le", None)
    return "<br>".join(
        f"`{name}`: {', '.join(sorted(seen))}" if seen and name not in _UNLISTED else code(name)
        for name, seen in values.items()
    )
