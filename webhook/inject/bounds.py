"""What a namespace's LimitRanges ask of one more container.

The API server checks them after the webhook has answered, so a container that broke one would get its pod
refused.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Protocol

from kubeio.objects import Json, dig, listed, mapping
from webhook.inject.quantity import QuantityError, amount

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
        """Never fails: one odd LimitRange must not cost the others."""
        return cls.strictest(
            cls(
                _cpu(limit, "min"),
                _cpu(limit, "maxLimitRequestRatio") or _ANY_RATIO,
                frozenset(name for key in _IMPOSING for name in mapping(limit, key)),
            )
            for limit in listed(limit_range, "spec", "limits")
            if dig(limit, "type") == "Container"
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


def _cpu(limit: Json, key: str) -> Decimal:
    """The API server stores numbers such as 1e1002. No CPU request is near one, so it counts as no bound."""
    try:
        return amount(dig(limit, key, "cpu") or 0)
    except QuantityError:
        return Decimal(0)


class BoundsByNamespace(Protocol):
    def bounds(self, namespace: str) -> Bounds: ...
