"""What no write shows: abandoned pauses, failed changes and leftovers."""

from collections.abc import Iterator

from gpulabels import keys
from gpulabels.operands import ALL_OPERANDS
from gpulabels.settings import STATE_KEY_OF
from gpulabels.upgrade import UPGRADE_FAILED, UPGRADE_REQUIRED
from gpuwarden.fleet.nodes import Node
from gpuwarden.fleet.pauses import Owner
from gpuwarden.fleet.problems import Problem
from gpuwarden.fleet.survey import Survey
from webhook.findings import shown
from webhook.outcomes import Severity
from webhook.rules import AuditRule
from webhook.writers import ACCOUNTS, Writer

_MANAGER_OF = {
    keys.MIG_CONFIG: Writer.MIG_MANAGER,
    keys.VGPU_CONFIG: Writer.VGPU_MANAGER,
    keys.CC_MODE: Writer.CC_MANAGER,
}


def pauses(survey: Survey) -> Iterator[Problem]:
    for node, holds in survey.holds.items():
        for hold in holds:
            if hold.is_abandoned:
                command = survey.cures.gpuwarden("unpause", node)
                yield Problem(AuditRule.PAUSE_ABANDONED, Severity.FAULT, node, str(hold), command)
            elif hold.owner is Owner.UNKNOWN:
                survey.could_not_check("whether pauses are abandoned", hold.evidence)
                command = survey.cures.gpuwarden("unpause", node, "--dry-run")
                yield Problem(AuditRule.PAUSE_OWNER_UNKNOWN, Severity.WARNING, node, str(hold), command)


def states(survey: Survey) -> Iterator[Problem]:
    for node in survey.nodes:
        yield from _failed_changes(node, survey)
        yield from _invalid_mig(node, survey)
        yield from _leftovers(node, survey)


def _failed_changes(node: Node, survey: Survey) -> Iterator[Problem]:
    for key, manager in _MANAGER_OF.items():
        if node.labels.get(STATE_KEY_OF[key]) == "failed":
            message = (
                f'{STATE_KEY_OF[key]} is "failed" for {shown(node.labels.get(key))}: mend what the log of '
                f"the {manager} pod names, and restart it for another try"
            )
            command = survey.cures.restart(ACCOUNTS[manager][0], node.name)
            yield Problem(AuditRule.STATE_FAILED, Severity.FAULT, node.name, message, command)
    if node.labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED:
        message = (
            f'{keys.UPGRADE_STATE} is "{UPGRADE_FAILED}": mend what the node\'s events name, and queue the '
            "upgrade again"
        )
        command = survey.cures.relabel(node.name, {keys.UPGRADE_STATE: UPGRADE_REQUIRED})
        yield Problem(AuditRule.STATE_FAILED, Severity.FAULT, node.name, message, command)


def _invalid_mig(node: Node, survey: Survey) -> Iterator[Problem]:
    if "MIG-INVALID" in (product := node.labels.get(keys.GPU_PRODUCT, "")):
        message = (
            f'{keys.GPU_PRODUCT} is {shown(product)}, as the "single" strategy cannot describe this MIG '
            'layout: give every GPU the same profile, or use the "mixed" strategy for the whole cluster'
        )
        command = survey.cures.mixed_strategy(survey.catalog.policy)
        yield Problem(AuditRule.MIG_INVALID, Severity.FAULT, node.name, message, command)


def _leftovers(node: Node, survey: Survey) -> Iterator[Problem]:
    if node.labels.get(keys.GPU_PRESENT) != "false":
        return
    # The switch for all operands starts none, and the operator leaves it in place.
    if left := sorted(
        key
        for key, value in node.labels.items()
        if keys.is_deploy_key(key) and key != ALL_OPERANDS and value != "false"
    ):
        operands = ", ".join(key.removeprefix(keys.DEPLOY_PREFIX) for key in left)
        message = f'{keys.GPU_PRESENT} is "false", but deploy labels are left for {operands}: remove them'
        command = survey.cures.relabel(node.name, dict.fromkeys(left))
        yield Problem(AuditRule.LEFTOVER_DEPLOY_LABELS, Severity.FAULT, node.name, message, command)
