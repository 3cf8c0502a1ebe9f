"""What a rule can be told to do, what can come of it, and the shape of a row in the table of rules."""

from enum import StrEnum
from typing import Self


class Action(StrEnum):
    ENFORCE = "enforce"
    DENY = "deny"
    """For a rule of the policy: as `enforce`, but what would only be warned of is refused."""
    WARN = "warn"
    OFF = "off"


class Outcome(StrEnum):
    """From the mildest to the strongest."""

    ALLOWED = "allowed"
    WARNED = "warned"
    INJECTED = "injected"
    REPAIRED = "repaired"
    DENIED = "denied"


class Severity(StrEnum):
    FAULT = "fault"
    WARNING = "warning"
    UNCHECKED = "unchecked"
    """The rule lacked the facts. A write gets a warning; an audit lists it as not checked."""


class Rule(StrEnum):
    """A rule is its id, and carries the rest of its row. A rule in doubt may say less than its row."""

    outcome: Outcome | None
    """What becomes of a request when the rule is enforced. None if it judges no request."""
    severity: Severity | None
    """What an audit makes of it. None if no audit can see it."""
    summary: str

    def __new__(
        cls, name: str, outcome: Outcome | None = None, severity: Severity | None = None, summary: str = ""
    ) -> Self:
        rule = str.__new__(cls, name)
        rule._value_, rule.outcome, rule.severity, rule.summary = name, outcome, severity, summary
        return rule
