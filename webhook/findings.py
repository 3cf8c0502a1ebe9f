"""What rules return, and how the configured actions turn that into one verdict."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from gpuconfig.outcomes import Action, Outcome
from kubeio.logs import printable
from webhook.review import Change

PatchOperation = dict[str, Any]

_STRENGTH = {outcome: place for place, outcome in enumerate(Outcome)}


@dataclass(frozen=True, slots=True)
class Finding:
    rule: str
    enforced: Outcome
    """What becomes of the request when the rule's action is `enforce`."""
    message: str
    change: Change | None = None
    patch: tuple[PatchOperation, ...] = ()
    public: str = ""
    """The message without the names of tenants' pods, if it has any."""


@dataclass(frozen=True, slots=True)
class Ruling:
    finding: Finding
    outcome: Outcome

    @property
    def text(self) -> str:
        held_back = self.outcome is not self.finding.enforced
        note = f" (not enforced; would be {self.finding.enforced})" if held_back else ""
        return printable(f"[{self.finding.rule}]{note} {self.finding.message}")

    def saying(self, message: str) -> "Ruling":
        return replace(self, finding=replace(self.finding, message=message))


@dataclass(frozen=True, slots=True)
class Verdict:
    writer: str
    """The kind of writer, from a closed set, because it is a metric's label."""
    rulings: tuple[Ruling, ...] = ()
    conflict: bool = False
    """A denial is a 409, which tells the client to read again. Otherwise it is a 403."""
    tidying: tuple[PatchOperation, ...] = ()
    """Removes what gpuwarden itself left on the object. It is no finding."""

    @property
    def outcome(self) -> Outcome:
        strongest = Outcome.ALLOWED
        for ruling in self.rulings:
            if _STRENGTH[ruling.outcome] > _STRENGTH[strongest]:
                strongest = ruling.outcome
        return strongest

    def having(self, *outcomes: Outcome) -> list[Ruling]:
        return [ruling for ruling in self.rulings if ruling.outcome in outcomes]

    @property
    def patch(self) -> list[PatchOperation]:
        applied = self.having(Outcome.REPAIRED, Outcome.INJECTED)
        return [*(operation for ruling in applied for operation in ruling.finding.patch), *self.tidying]


def apply_actions(findings: Iterable[Finding], action_of: Callable[[str], Action]) -> tuple[Ruling, ...]:
    rulings = [
        Ruling(finding, Outcome.WARNED if action is Action.WARN else finding.enforced)
        for finding in findings
        if (action := action_of(finding.rule)) is not Action.OFF
    ]
    if any(ruling.outcome is Outcome.DENIED for ruling in rulings):
        # Nothing of a denied request is stored, so nothing was repaired.
        return tuple(ruling for ruling in rulings if ruling.outcome is not Outcome.REPAIRED)
    return tuple(rulings)


def pointer(*segments: str | int) -> str:
    """A JSON Patch path."""
    return "".join("/" + str(segment).replace("~", "~0").replace("/", "~1") for segment in segments)
