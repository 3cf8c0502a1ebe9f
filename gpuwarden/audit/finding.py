"""What a check of the audit yields."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from gpuconfig.outcomes import Rule, Severity
from gpuwarden.fleet.evidence import Diagnosis
from gpuwarden.fleet.fleet import NotChecked
from kubeio.objects import Json


@dataclass(frozen=True, slots=True)
class AuditFinding:
    rule: str
    severity: Severity
    name: str
    """Of the object. For one in a namespace, `namespace/name`."""
    message: str
    """Without the object's name, so that equal findings share a row."""
    command: str
    """What cures it."""
    kind: str = "Node"
    cause: str = ""
    """Why the node does not serve, where this finding knows better than the node's state does."""
    diagnosis: Diagnosis = field(default_factory=Diagnosis)
    gist: str = ""
    """The same for the objects that share this cause, where their messages differ in details."""
    explained_by: str = ""
    """The rule whose finding, if there is one, makes this a mere symptom."""
    effect: str = ""
    """What it does to the node's GPUs."""
    costs: tuple[str, ...] = ()
    """The nodes that lack GPUs because of it, where it is not about a node."""
    set_apart_by: str = ""
    """What the nodes with this cause have, and their like that work have not."""
    facts: Json | None = field(default=None, compare=False)
    """What the message says, as fields for a script."""


def finding(
    rule: Rule, name: str, message: str, command: str, kind: str = "Node", facts: Json | None = None
) -> AuditFinding:
    """One that has the severity of its rule."""
    return AuditFinding(rule, rule.severity or Severity.WARNING, name, message, command, kind, facts=facts)


def warning(
    rule: Rule, name: str, message: str, command: str, kind: str = "Node", facts: Json | None = None
) -> AuditFinding:
    return AuditFinding(rule, Severity.WARNING, name, message, command, kind, facts=facts)


Findings = Iterator[AuditFinding | NotChecked]
