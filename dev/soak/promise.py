"""One thing that gpuwarden promises, and how often a soak saw it broken."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Promise:
    text: str
    broken: int
    """How often."""
    chances: int

    @property
    def is_kept(self) -> bool:
        """A promise that was never put to the test is not."""
        return self.broken == 0 and self.chances > 0


def counted(text: str, failures: Iterable[bool]) -> Promise:
    outcomes = list(failures)
    return Promise(text, sum(outcomes), len(outcomes))
