"""The finding that sets a label right."""

from gpuconfig.outcomes import Outcome
from gpuconfig.rules import GuardRule
from kubeio.logs import shorten, shown
from webhook.findings import Finding, PatchOperation, pointer
from webhook.review import Change


def repair(rule: GuardRule, change: Change, kept: str | None, reason: str) -> Finding:
    path = pointer("metadata", "labels", change.key)
    operation: PatchOperation = (
        {"op": "remove", "path": path} if kept is None else {"op": "add", "path": path, "value": kept}
    )
    message = f"{shorten(change.key, 120)}: {shown(kept)} in place of {shown(change.sent)}, as {reason}"
    return Finding(rule, Outcome.REPAIRED, message, change, (operation,))
