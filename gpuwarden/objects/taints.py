"""Taints, and whether a pod's tolerations get it past one."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kubeio.objects import Json, dig

CORDON = "node.kubernetes.io/unschedulable"


class Taint(NamedTuple):
    key: str
    value: str
    effect: str

    @classmethod
    def of(cls, taint: Any) -> "Taint":
        return cls(*(str(dig(taint, name) or "") for name in cls._fields))

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"

    def is_tolerated_by(self, tolerations: Iterable[Json]) -> bool:
        return any(
            dig(each, "effect") in (None, "", self.effect)
            and dig(each, "key") in (None, "", self.key)
            and (dig(each, "operator") == "Exists" or (dig(each, "value") or "") == self.value)
            for each in tolerations
        )
