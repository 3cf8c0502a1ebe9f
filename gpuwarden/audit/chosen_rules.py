"""An audit that reports only some of the rules."""

from collections.abc import Collection
from dataclasses import replace

from gpuwarden.audit.finding import AuditFinding, Findings
from gpuwarden.audit.run import FLEET_CHECKS, Audit, audit_of
from gpuwarden.fleet.fleet import Fleet


def audit_of_rules(fleet: Fleet, rules: Collection[str]) -> Audit:
    """A symptom is folded only into a cause that is reported too, or the rule would seem to be clean."""

    def unfolded(fleet: Fleet) -> Findings:
        for each in (each for check in FLEET_CHECKS for each in check(fleet)):
            if isinstance(each, AuditFinding) and each.explained_by not in rules:
                each = replace(each, explained_by="")
            yield each

    whole = audit_of(fleet, [unfolded])
    return replace(whole, findings=[each for each in whole.findings if each.rule in rules])
