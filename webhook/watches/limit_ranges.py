"""What a namespace's LimitRanges ask of one more container.

The API server checks them after the webhook has answered, so a container that broke one would get its pod
refused.
"""

import logging
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal

from kubeio.client import Client, Json
from kubeio.errors import KubeError
from kubeio.watch import Changed, Deleted, Event, Listed, list_and_watch
from webhook.inject.quantity import amount

log = logging.getLogger(__name__)

LIMIT_RANGES = "/api/v1/limitranges"

_ANY_RATIO = Decimal("Infinity")
# A ratio refuses a container that does not name the resource, and the others give it one.
_IMPOSING = ("default", "defaultRequest", "maxLimitRequestRatio")


@dataclass(frozen=True)
class Bounds:
    least_cpu: Decimal = Decimal(0)
    cpu_ratio: Decimal = _ANY_RATIO
    imposed: frozenset[str] = frozenset()
    """The resources that every container must have."""
    are_known: bool = True

    @classmethod
    def of(cls, limit_range: Json) -> "Bounds":
        limits = (limit_range.get("spec") or {}).get("limits") or ()
        return cls.strictest(
            cls(
                amount((limit.get("min") or {}).get("cpu", 0)),
                amount((limit.get("maxLimitRequestRatio") or {}).get("cpu", 0)) or _ANY_RATIO,
                frozenset(name for key in _IMPOSING for name in limit.get(key) or ()),
            )
            for limit in limits
            if limit.get("type") == "Container"
        )

    @classmethod
    def strictest(cls, several: Iterable["Bounds"]) -> "Bounds":
        result = cls()
        for each in several:
            result = cls(
                max(result.least_cpu, each.least_cpu),
                min(result.cpu_ratio, each.cpu_ratio),
                result.imposed | each.imposed,
            )
        return result

    def allow_cpu(self, request: Decimal, limit: Decimal) -> bool:
        """The ratio itself is avoided, because the API server compares it in floating point."""
        return request >= self.least_cpu and (not 0 < request < limit or limit / request < self.cpu_ratio)


class LimitRanges:
    """Knows of none until it is told. One thread writes, by replacing whole maps, and any may read."""

    def __init__(self) -> None:
        self._namespaces: dict[str, Mapping[str, Bounds]] = {}
        self._awaits_list = False

    def bounds(self, namespace: str) -> Bounds:
        if self._awaits_list:
            return Bounds(are_known=False)
        return Bounds.strictest(self._namespaces.get(namespace, {}).values())

    def apply(self, event: Event) -> None:
        match event:
            case Listed(items):
                listed = LimitRanges()
                for item in items:
                    listed.apply(Changed(item))
                self._namespaces = listed._namespaces
                self._awaits_list = False
            case Changed(item) | Deleted(item):
                namespace, name = item["metadata"].get("namespace", ""), item["metadata"].get("name", "")
                ranges = {**self._namespaces.get(namespace, {}), name: Bounds.of(item)}
                if isinstance(event, Deleted):
                    del ranges[name]
                if ranges:
                    self._namespaces[namespace] = ranges
                else:
                    self._namespaces.pop(namespace, None)

    def start(self) -> None:
        """Follows the cluster's. Call it after the fork."""
        self._awaits_list = True
        threading.Thread(target=self._follow, name="limit-ranges", daemon=True).start()

    def _follow(self) -> None:
        try:
            client = Client()
        except KubeError as error:
            log.info("preflight is injected without regard to LimitRanges", extra={"cause": str(error)})
            self._awaits_list = False
            return
        for event in list_and_watch(client, LIMIT_RANGES):
            self.apply(event)
