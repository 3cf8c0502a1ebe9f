"""What a check of the audit yields."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gpuwarden.fleet.survey import Survey
from webhook.outcomes import Severity


@dataclass(frozen=True, slots=True)
class Problem:
    rule: str
    severity: Severity
    name: str
    """Of the object. For one in a namespace, `namespace/name`."""
    message: str
    """Without the object's name, so that equal problems share a row."""
    command: str
    """What cures it."""
    kind: str = "Node"


Check = Callable[[Survey], Iterable[Problem]]
