"""The pods whose preflight check waits. No I/O and no clock."""

# A waiting check asks every few seconds.
_GONE_SECONDS = 15
# Far more than a node runs, but any client may make up names.
_MOST_PODS = 1024


class WaitingPods:
    def __init__(self) -> None:
        # By the name's hash, as a name may be long. The oldest comes first.
        self._refused_at: dict[int, float] = {}

    def note(self, pod: tuple[str, str], waits: bool, now: float) -> None:
        self._refused_at.pop(hash(pod), None)
        if waits:
            self._refused_at[hash(pod)] = now
        if len(self._refused_at) > _MOST_PODS:
            del self._refused_at[next(iter(self._refused_at))]

    def has(self, pod: tuple[str, str], now: float) -> bool:
        return hash(pod) in self._refused_at and now - self._refused_at[hash(pod)] < _GONE_SECONDS

    def count(self, now: float) -> int:
        return sum(now - refused_at < _GONE_SECONDS for refused_at in self._refused_at.values())
