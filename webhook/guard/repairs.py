"""The guard's rule ids, and the finding that sets a label right."""

from enum import StrEnum

from webhook.findings import Finding, Outcome, PatchOperation, pointer, shorten, shown
from webhook.review import Change


class GuardRule(StrEnum):
    OPERATOR_OVERWRITE = "operator-stale-overwrite"
    OPERATOR_UPGRADE = "operator-stale-upgrade"
    OPERATOR_OPT_OUT = "operator-opt-out"
    MANAGER_OPT_OUT = "manager-opt-out"
    MANAGER_UNSET = "manager-unset-label"
    MANAGER_OWN_PAUSE = "manager-own-pause"


def repair(rule: GuardRule, change: Change, kept: str | None, reason: str) -> Finding:
    path = pointer("metadata", "labels", change.key)
    operation: PatchOperation = (
        {"op": "remove", "path": path} if kept is None else {"op": "add", "path": path, "value": kept}
    )
    message = f"{shorten(change.key, 120)}: {shown(kept)} in place of {shown(change.sent)}, as {reason}"
    return Finding(rule, Outcome.REPAIRED, message, change, (operation,))
