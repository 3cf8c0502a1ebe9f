"""The policy's rules over nodes and over the templates that nodes are born from."""

from collections.abc import Iterable, Iterator

from gpulabels.deploy import paused_keys
from gpulabels.keys import NVIDIA_PREFIX, Labels
from gpuwarden.fleet.problems import Problem
from gpuwarden.fleet.saved import required_values
from gpuwarden.fleet.selectors import parse_selector
from gpuwarden.fleet.source import NODE_POOLS
from gpuwarden.fleet.survey import Survey
from kubeio.objects import Json, dig
from webhook.outcomes import Severity
from webhook.policy.flaws import Flaw
from webhook.policy.judge import flaws_of
from webhook.rules import AuditRule, PolicyRule


def node_labels(survey: Survey) -> Iterator[Problem]:
    for node in survey.nodes:
        for flaw in _checked(survey, flaws_of(node.labels, node.name, survey.catalog)):
            if flaw.rule == PolicyRule.MIG_STRATEGY:
                command = survey.cures.mixed_strategy(survey.catalog.policy)
            elif flaw.fix:
                command = survey.cures.relabel(node.name, flaw.fix)
            else:
                command = survey.cures.kubectl("get", "configmaps", "-n", survey.cures.namespace)
            yield Problem(flaw.rule, flaw.severity, node.name, flaw.message, command)


def pool_templates(survey: Survey) -> Iterator[Problem]:
    """Labels given at registration never reach the webhook."""
    with survey.if_allowed("Karpenter's NodePools"):
        for pool in survey.source.items(NODE_POOLS):
            name = pool["metadata"]["name"]
            selected = parse_selector(survey.selector)
            label_sets = [
                each for each in _label_sets(pool) if selected({"karpenter.sh/nodepool": name, **each})
            ]
            survey.pools += bool(label_sets)
            command = survey.cures.kubectl("edit", "nodepools.karpenter.sh", name)
            flaws = (flaw for labels in label_sets for flaw in _template_flaws(labels, survey))
            yield from dict.fromkeys(
                Problem(flaw.rule, flaw.severity, name, flaw.message, command, NODE_POOLS.kind)
                for flaw in _checked(survey, flaws)
            )


def _label_sets(pool: Json) -> list[Labels]:
    """The labels that every node gets, and then those with each value that a requirement leaves open."""
    required = required_values(pool)
    fixed = {key: values[0] for key, values in required if len(values) == 1}
    fixed |= dig(pool, "spec", "template", "metadata", "labels") or {}
    choices = [{**fixed, key: value} for key, values in required if key not in fixed for value in values]
    return [fixed, *choices]


def _template_flaws(labels: Labels, survey: Survey) -> Iterator[Flaw]:
    yield from flaws_of(
        {k: v for k, v in labels.items() if k.startswith(NVIDIA_PREFIX)}, None, survey.catalog
    )
    for pause, keys in paused_keys(labels).items():
        problem = f"{', '.join(keys)} would start as {pause}, which no manager has laid"
        cure = "take the pause out of the template"
        yield Flaw(AuditRule.PAUSE_ABANDONED, Severity.FAULT, keys[0], frozenset(keys), problem, cure)


def _checked(survey: Survey, flaws: Iterable[Flaw]) -> Iterator[Flaw]:
    for flaw in flaws:
        if flaw.severity is Severity.UNCHECKED:
            survey.could_not_check(f"the names in {flaw.key}", flaw.cure)
        else:
            yield flaw
