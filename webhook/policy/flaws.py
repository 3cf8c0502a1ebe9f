"""What a rule of the policy returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuconfig.outcomes import Rule, Severity


@dataclass(frozen=True, slots=True)
class Flaw:
    """Something wrong with a set of labels."""

    rule: str
    severity: Severity
    key: str
    causes: frozenset[str]
    """The values or operands at fault. A write brings the flaw in only if it adds one."""
    problem: str
    cure: str
    fix: Mapping[str, str | None] = field(default_factory=dict)
    """The cure as a label patch, where there is a likely one."""
    public: str = ""
    """The message without the names of tenants' pods, if it has any."""

    @property
    def message(self) -> str:
        return f"{self.problem}: {self.cure}"


def flaw(
    rule: Rule, key: str, cause: str, problem: str, cure: str, fix: Mapping[str, str | None] | None = None
) -> Flaw:
    """One that is certain, and so has the severity of its rule."""
    return Flaw(rule, rule.severity or Severity.WARNING, key, frozenset([cause]), problem, cure, fix or {})
