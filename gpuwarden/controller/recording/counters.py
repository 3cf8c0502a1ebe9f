"""The journal's metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuwarden.controller.recording.meter import CAUSES
from gpuwarden.journal.hours import MOST_POOLS, ON_OFFER, OTHER_POOLS
from kubeio.events import Fate

SAVED, NOT_SAVED = "saved", "failed"


class JournalMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"gpuwarden_{name}", meaning, labels, registry=registry)

        self._present = counter(
            "fleet_present_gpu_seconds", "Time of physical GPUs: on offer plus lost", "pool"
        )
        self._on_offer = counter("fleet_on_offer_gpu_seconds", "Time in which GPUs were on offer", "pool")
        self._lost = counter(
            "fleet_lost_gpu_seconds",
            "Time in which GPUs were not on offer, by its one cause",
            "pool",
            "cause",
        )
        self._pools: set[str] = set()
        self.unknown = counter(
            "fleet_unknown_gpu_seconds",
            "An estimate for time that no controller saw, added when the next one first saves",
        )
        self.saves = counter("controller_history_saves", "Tries to write a ConfigMap of history", "result")
        self.pod_events = counter(
            "controller_pod_events",
            "Events for the pods that a failure hit: sent, dropped from a full queue, or refused",
            "result",
        )
        self.lost_now = Gauge(
            "gpuwarden_fleet_gpus_lost",
            "GPUs that are not on offer now, while it leads",
            ["cause"],
            registry=registry,
        )
        for result in (SAVED, NOT_SAVED):
            self.saves.labels(result)
        for fate in Fate:
            self.pod_events.labels(fate)

    def count(self, pool: str, cause: str, seconds: int) -> None:
        if pool not in self._pools and len(self._pools) >= 2 * MOST_POOLS:
            pool = OTHER_POOLS
        if pool not in self._pools:
            self._pools.add(pool)
            self._on_offer.labels(pool)
            for each in CAUSES:
                self._lost.labels(pool, each)
        self._present.labels(pool).inc(seconds)
        (self._on_offer.labels(pool) if cause == ON_OFFER else self._lost.labels(pool, cause)).inc(seconds)
