"""What no write shows: abandoned pauses, failed changes and leftovers."""

from collections.abc import Iterator
from dataclasses import replace

from gpuconfig.cluster_policy import may_run
from gpuconfig.rules import AuditRule, PolicyRule
from gpulabels import keys
from gpulabels.managers import FAILED, MANAGERS
from gpulabels.mig import INVALID
from gpulabels.operands import is_chosen
from gpulabels.settings import MIG_DISABLED
from gpulabels.upgrade import UPGRADE_FAILED, UPGRADE_REQUIRED
from gpuwarden.audit.facts import hold_facts, label_facts
from gpuwarden.audit.finding import AuditFinding, Findings, finding, warning
from gpuwarden.fleet.fleet import NodeView, NotChecked
from gpuwarden.fleet.leads import lead_of_change, lead_of_node
from gpuwarden.fleet.pauses import Owner
from kubeio.logs import shown

_EXPLAIN_INVALID_MIG = (PolicyRule.MIG_STRATEGY, PolicyRule.MIG_ON_SOME_GPUS, PolicyRule.MIG_NO_INSTANCES)


def pauses(view: NodeView) -> Findings:
    for hold in view.holds:
        look, facts = view.cures.gpuwarden("unpause", view.name, "--dry-run"), hold_facts(hold)
        if hold.is_abandoned:
            broken, command = view.broken_link, view.cures.gpuwarden("unpause", view.name)
            caveat = f". Lifting the pause gives no GPU while {broken.brief}" if broken else ""
            yield finding(AuditRule.PAUSE_ABANDONED, view.name, f"{hold}{caveat}", command, facts=facts)
        elif hold.owner is Owner.IN_DOUBT:
            advice = "The pause may be abandoned: if that pod's log shows no reset, lift it with --force"
            yield finding(AuditRule.PAUSE_MAYBE_ABANDONED, view.name, f"{hold}. {advice}", look, facts=facts)
        elif hold.owner is Owner.UNKNOWN:
            yield NotChecked("whether pauses are abandoned", hold.evidence)
            yield finding(AuditRule.PAUSE_OWNER_UNKNOWN, view.name, str(hold), look, facts=facts)


def states(view: NodeView) -> Findings:
    yield from _failed_changes(view)
    yield from _invalid_mig(view)
    yield from _leftovers(view)


def _failed_changes(view: NodeView) -> Iterator[AuditFinding]:
    for pause, manager in MANAGERS.items():
        if view.labels.get(manager.state_key) == FAILED and not view.awaits_answer:
            message = (
                f'{manager.state_key} is "{FAILED}" for {shown(view.labels.get(manager.config_key))}: mend '
                f"what the log of the {manager.name} pod names, and restart it for another try"
            )
            command = view.cures.restart(pause, view.name)
            facts = label_facts(view.labels, manager.config_key, manager.state_key)
            found = finding(AuditRule.STATE_FAILED, view.name, message, command, facts=facts)
            yield replace(found, diagnosis=view.cluster.evidence.diagnose(lead_of_change(manager, view)))
    if view.labels.get(keys.UPGRADE_STATE) == UPGRADE_FAILED:
        message = (
            f'{keys.UPGRADE_STATE} is "{UPGRADE_FAILED}": mend what the node\'s events name, and queue the '
            "upgrade again"
        )
        command = view.cures.relabel(view.name, {keys.UPGRADE_STATE: UPGRADE_REQUIRED})
        facts = label_facts(view.labels, keys.UPGRADE_STATE)
        found = finding(AuditRule.STATE_FAILED, view.name, message, command, facts=facts)
        yield replace(found, diagnosis=view.cluster.evidence.diagnose(lead_of_node(view)))


def _invalid_mig(view: NodeView) -> Iterator[AuditFinding]:
    product = view.labels.get(keys.GPU_PRODUCT, "")
    is_explained = any(each.rule in _EXPLAIN_INVALID_MIG for each in view.flaws)
    if INVALID not in product or is_explained or view.managers_at_work or view.awaits_answer:
        return
    message = (
        f'{keys.GPU_PRODUCT} is {shown(product)}, as the "single" strategy cannot describe this MIG layout'
    )
    policy, facts = view.policy, label_facts(view.labels, keys.GPU_PRODUCT, keys.MIG_CONFIG)
    if (
        may_run("device-plugin", view.labels, policy)
        and view.cluster.catalog.mig_strategy(view.labels) != "mixed"
    ):
        advice = f'give every GPU instances of one profile, or turn MIG off with "{MIG_DISABLED}"'
        command = view.cures.relabel(view.name, {keys.MIG_CONFIG: MIG_DISABLED})
        yield finding(AuditRule.MIG_INVALID, view.name, f"{message}: {advice}", command, facts=facts)
    else:
        effect = "that affects only the node's labels, since no device plugin of the operator's goes by it"
        yield warning(
            AuditRule.MIG_INVALID, view.name, f"{message}: {effect}", "# nothing to do", facts=facts
        )


def _leftovers(view: NodeView) -> Iterator[AuditFinding]:
    if view.labels.get(keys.GPU_PRESENT) != "false":
        return
    if left := [key for key in view.node.starting_labels if not is_chosen(view.labels[key])]:
        operands = ", ".join(key.removeprefix(keys.DEPLOY_PREFIX) for key in left)
        message = f'{keys.GPU_PRESENT} is "false", but deploy labels are left for {operands}: remove them'
        command = view.cures.relabel(view.name, dict.fromkeys(left))
        facts = label_facts(view.labels, *left)
        yield finding(AuditRule.LEFTOVER_DEPLOY_LABELS, view.name, message, command, facts=facts)
