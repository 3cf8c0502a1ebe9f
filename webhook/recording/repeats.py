"""Tells a second review of one patch from a new write.

The API server reviews a patch again when it has lost a race for the node, and gives that review a new uid.
"""

from collections import OrderedDict
from typing import NamedTuple

from gpuconfig.outcomes import Outcome
from webhook.recording.writes import Write

_WINDOW_SECONDS = 5
_MOST_FOR_A_NODE = 32


class _Seen(NamedTuple):
    at: float
    fingerprint: int
    results: tuple[int, ...]
    """Of each label with the value that it has once the write is stored."""


class Repeats:
    def __init__(self) -> None:
        self._by_node: OrderedDict[int, list[_Seen]] = OrderedDict()

    def is_repeat(self, write: Write) -> bool:
        """Remembers the write if it is none. Pods are never repeats: those of one owner look the same."""
        if write.kind != "Node":
            return False
        while self._by_node and not _is_recent(next(iter(self._by_node.values()))[-1], write):
            self._by_node.popitem(last=False)

        node = hash(write.subject)
        recent = [seen for seen in self._by_node.get(node, ()) if _is_recent(seen, write)]
        rulings = tuple(
            (each.finding.rule, each.outcome, each.finding.change) for each in write.verdict.rulings
        )
        fingerprint = hash((write.user, write.settings, rulings))
        if any(seen.fingerprint == fingerprint for seen in recent):
            return True

        changes = () if write.verdict.outcome is Outcome.DENIED else write.settings
        # A write whose result is being changed has been stored, so another like it will be a new one.
        starts = {hash((change.key, change.live)) for change in changes}
        recent = [seen for seen in recent[1 - _MOST_FOR_A_NODE :] if starts.isdisjoint(seen.results)]
        results = tuple(hash((change.key, change.sent)) for change in changes[:_MOST_FOR_A_NODE])
        self._by_node[node] = [*recent, _Seen(write.at, fingerprint, results)]
        self._by_node.move_to_end(node)
        return False


def _is_recent(seen: _Seen, write: Write) -> bool:
    # The clock may have been set back.
    return abs(write.at - seen.at) < _WINDOW_SECONDS
