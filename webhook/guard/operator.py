"""Writes of the GPU Operator that no fresh read could have produced.

It reads again after a denial, but one node that is denied for good stalls its work on all the others.
So a denial must be one that a fresh read cures, and anything else is a repair.
"""

from collections.abc import Iterator

from gpuconfig.outcomes import Outcome
from gpuconfig.rules import GuardRule
from gpulabels.keys import MIG_CONFIG, UPGRADE_STATE, is_deploy_key
from gpulabels.operands import is_chosen
from gpulabels.upgrade import STATES_BEFORE_UPGRADE, UPGRADE_REQUIRED
from kubeio.logs import shorten, shown
from webhook.findings import Finding
from webhook.guard.repairs import repair
from webhook.review import Change, LabelWrite


def judge_operator(write: LabelWrite) -> Iterator[Finding]:
    for change in write.changes():
        if (is_deploy_key(change.key) or change.key == MIG_CONFIG) and change.live and change.sent:
            yield _stale(GuardRule.OPERATOR_OVERWRITE, change)
        elif change.key == UPGRADE_STATE and _restarts_upgrade(change):
            yield _stale(GuardRule.OPERATOR_UPGRADE, change)
        elif is_deploy_key(change.key) and change.sent is None and is_chosen(change.live or ""):
            reason = "the operator's next pass would turn a deleted opt-out into true"
            # Whole, pauses included: the stale-write policy would refuse any other value.
            yield repair(GuardRule.OPERATOR_OPT_OUT, change, change.live, reason)


def _restarts_upgrade(change: Change) -> bool:
    return change.sent == UPGRADE_REQUIRED and (change.live or "") not in STATES_BEFORE_UPGRADE


def _stale(rule: GuardRule, change: Change) -> Finding:
    message = (
        f"{shorten(change.key, 120)} is {shown(change.live)}, so {shown(change.sent)} comes from a stale "
        "read; read the node again"
    )
    return Finding(rule, Outcome.DENIED, message, change)
