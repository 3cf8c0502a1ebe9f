"""What no write shows: abandoned pauses, failed changes and leftovers."""

from collections.abc import Iterator

from gpuconfig.cluster_policy import may_run
from gpuconfig.rules import AuditRule, PolicyRule
from gpuconfig.writers import ACCOUNTS, Writer
from gpulabels import keys
from gpulabels.mig import INVALID
from gpulabels.settings import MIG_DISABLED, STATE_KEY_OF
from gpulabels.upgrade import UPGRADE_FAILED, UPGRADE_REQUIRED
from gpuwarden.audit.finding import Problem, problem, warning
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.operand_chain import Chain
from gpuwarden.fleet.pauses import Owner
from gpuwarden.objects.node import Node
from kubeio.logs import shown

_MANAGER_OF = {
    keys.MIG_CONFIG: Writer.MIG_MANAGER,
    keys.VGPU_CONFIG: Writer.VGPU_MANAGER,
    keys.CC_MODE: Writer.CC_MANAGER,
}
_EXPLAIN_INVALID_MIG = (PolicyRule.MIG_STRATEGY, PolicyRule.MIG_ON_SOME_GPUS, PolicyRule.MIG_NO_INSTANCES)


def pauses(survey: Fleet) -> Iterator[Problem]:
    for node, holds in survey.holds.items():
        for hold in holds:
            look = survey.cures.gpuwarden("unpause", node, "--dry-run")
            if hold.is_abandoned:
                broken = next(
                    (link for link in survey.chains.get(node, Chain()).broken if link.stops_gpus), None
                )
                caveat = f". Lifting the pause gives no GPU while {broken.brief}" if broken else ""
                yield problem(
                    AuditRule.PAUSE_ABANDONED,
                    node,
                    f"{hold}{caveat}",
                    survey.cures.gpuwarden("unpause", node),
                )
            elif hold.owner is Owner.IN_DOUBT:
                advice = "The pause may be abandoned: if that pod's log shows no reset, lift it with --force"
                yield problem(AuditRule.PAUSE_MAYBE_ABANDONED, node, f"{hold}. {advice}", look)
            elif hold.owner is Owner.UNKNOWN:
                survey.could_not_check("whether pauses are abandoned", hold.evidence)
                yield problem(AuditRule.PAUSE_OWNER_UNKNOWN, node, str(hold), look)


def states(survey: Fleet) -> Iterator[Problem]:
    for node in survey.nodes:
        yield from _failed_changes(node, survey)
        yield from _invalid_mig(node, survey)
        yield from _leftovers(node, survey)


def _failed_changes(node: Node, survey: Fleet) -> Iterator[Problem]:
    for key, manager in _MANAGER_OF.items():
        if node.labels.get(STATE_KEY_OF[key]) == "failed":
            message = (
                f'{STATE_KEY_OF[key]} is "failed" for {shown(node.labels.get(key))}: mend what the log of '
                f"the {manager} pod names, and restart it for another try"
            )
            command = survey.cures.restart(ACCOUNTS[manager][0], node.name)
            yield problem(AuditRule.STATE_FAILED, node.name, message, command)
    if node.labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED:
        message = (
            f'{keys.UPGRADE_STATE} is "{UPGRADE_FAILED}": mend what the node\'s events name, and queue the '
            "upgrade again"
        )
        command = survey.cures.relabel(node.name, {keys.UPGRADE_STATE: UPGRADE_REQUIRED})
        yield problem(AuditRule.STATE_FAILED, node.name, message, command)


def _invalid_mig(node: Node, survey: Fleet) -> Iterator[Problem]:
    product = node.labels.get(keys.GPU_PRODUCT, "")
    is_explained = any(each.rule in _EXPLAIN_INVALID_MIG for each in survey.flaws[node.name])
    if INVALID not in product or is_explained or survey.managers_at_work(node):
        return
    message = (
        f'{keys.GPU_PRODUCT} is {shown(product)}, as the "single" strategy cannot describe this MIG layout'
    )
    policy = survey.catalog.policy
    if may_run("device-plugin", node.labels, policy) and survey.catalog.mig_strategy(node.labels) != "mixed":
        advice = f'give every GPU instances of one profile, or turn MIG off with "{MIG_DISABLED}"'
        command = survey.cures.relabel(node.name, {keys.MIG_CONFIG: MIG_DISABLED})
        yield problem(AuditRule.MIG_INVALID, node.name, f"{message}: {advice}", command)
    else:
        effect = "that affects only the node's labels, since no device plugin of the operator's goes by it"
        yield warning(AuditRule.MIG_INVALID, node.name, f"{message}: {effect}", "# nothing to do")


def _leftovers(node: Node, survey: Fleet) -> Iterator[Problem]:
    if node.labels.get(keys.GPU_PRESENT) == "false" and (left := node.starting_labels):
        operands = ", ".join(key.removeprefix(keys.DEPLOY_PREFIX) for key in left)
        message = f'{keys.GPU_PRESENT} is "false", but deploy labels are left for {operands}: remove them'
        command = survey.cures.relabel(node.name, dict.fromkeys(left))
        yield problem(AuditRule.LEFTOVER_DEPLOY_LABELS, node.name, message, command)
