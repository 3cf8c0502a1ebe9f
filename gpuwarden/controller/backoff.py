"""How long a node's next write waits after its last.

Also after a success: if something undoes each write at once, the two must not race. So the wait doubles with
each act that repeats one before it, for as long as the node has a write to come.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpuwarden.controller.steps import Act, ActKind

_SHORTEST, _LONGEST, _LONGEST_AFTER_CONFLICT = 0.25, 30.0, 1.0


class _Streak(NamedTuple):
    until: float = 0.0
    delay: float = _SHORTEST
    kinds: frozenset[ActKind] = frozenset()


class Backoff:
    def __init__(self) -> None:
        self._streaks: dict[str, _Streak] = {}

    def due(self, writes: Sequence[Act], now: float) -> list[Act]:
        """Takes all of a plan's writes, and forgets the nodes that have none."""
        wanted = {act.node.name for act in writes}
        self._streaks = {name: each for name, each in self._streaks.items() if name in wanted}
        return [act for act in writes if self._streaks.get(act.node.name, _Streak()).until <= now]

    def note(self, act: Act, now: float, *, is_conflict: bool) -> None:
        last = self._streaks.get(act.node.name, _Streak())
        delay = last.delay * (2 if act.kind in last.kinds else 1)
        delay = min(delay, _LONGEST_AFTER_CONFLICT if is_conflict else _LONGEST)
        self._streaks[act.node.name] = _Streak(now + delay, delay, last.kinds | {act.kind})
