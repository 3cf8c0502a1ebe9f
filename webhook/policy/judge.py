"""All of the policy's rules, over a set of labels or over a write."""

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import workload_of
from gpuconfig.rules import PolicyRule
from gpulabels.keys import WORKLOAD_CONFIG, Labels
from webhook.policy.configs import config_flaws
from webhook.policy.flaws import Flaw
from webhook.policy.moves import move_flaws
from webhook.policy.operands import operand_flaws, workload_flaws
from webhook.policy.values import value_flaws
from webhook.review import LabelWrite


def flaws_of(labels: Labels, node: str | None, catalog: Catalog) -> list[Flaw]:
    """`node` is None for a template, whose nodes have no name yet."""
    return [*value_flaws(labels), *_joint_flaws(labels, node, catalog)]


def _joint_flaws(labels: Labels, node: str | None, catalog: Catalog) -> list[Flaw]:
    """Those that rest on more than one label."""
    return [*config_flaws(labels, node, catalog), *operand_flaws(labels, catalog.policy)]


def brought_in(write: LabelWrite, node: str, catalog: Catalog) -> list[Flaw]:
    live, sent = write.live, write.sent
    # Only a label that changes can bring in a flaw of its own, and a node has over a hundred.
    written = {key: value for key, value in sent.items() if live.get(key) != value}
    old = list(value_flaws({key: live[key] for key in written if key in live}))
    if joint := _joint_flaws(sent, node, catalog):
        # What a near miss hides was there already, so spelling it right brings nothing in.
        misses = (flaw for flaw in old if flaw.rule == PolicyRule.DEPLOY_NEAR_MISS)
        if respelled := {key: value or "" for flaw in misses for key, value in flaw.fix.items()}:
            old += _joint_flaws({**live, **respelled}, node, catalog)
        old += _joint_flaws(live, node, catalog)
        # The operator will now remove the labels of the workload that the node had.
        if workload_of(live, catalog.policy) != workload_of(sent, catalog.policy):
            old += workload_flaws({**live, WORKLOAD_CONFIG: sent.get(WORKLOAD_CONFIG, "")}, catalog.policy)
    known = {(flaw.rule, flaw.key, cause) for flaw in old for cause in flaw.causes}
    new = [
        flaw
        for flaw in (*value_flaws(written), *joint)
        if any((flaw.rule, flaw.key, cause) not in known for cause in flaw.causes)
    ]
    return [*new, *move_flaws(write, catalog.policy)]
