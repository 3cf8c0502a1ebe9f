"""The policy's rules over nodes and over the templates that nodes are born from."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gpuconfig.outcomes import Severity
from gpuconfig.rules import AuditRule, PolicyRule
from gpulabels.deploy import paused_keys
from gpulabels.keys import NVIDIA_PREFIX, Labels
from gpuwarden.audit.finding import Problem
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.objects.kinds import TEMPLATES
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod_status import Symptom
from gpuwarden.objects.pool_template import Template
from gpuwarden.objects.selectors import parse_selector
from webhook.policy.flaws import Flaw, flaw
from webhook.policy.judge import flaws_of


def node_labels(survey: Fleet) -> Iterator[Problem]:
    for node in survey.nodes:
        for found in _checked(survey, survey.flaws[node.name]):
            if found.fix:
                command = survey.cures.relabel(node.name, found.fix)
            else:
                command = _look_at_config(found, survey)
            if found.rule == PolicyRule.VALIDATOR_NEEDED:
                found = _by_its_pods(found, node, survey)
            yield Problem(found.rule, found.severity, node.name, found.message, command)


def _look_at_config(found: Flaw, fleet: Fleet) -> str:
    policy, namespace = fleet.catalog.policy, fleet.cures.namespace
    if policy and found.rule == PolicyRule.MIG_UNDER_NONE:
        return fleet.cures.kubectl("describe", "clusterpolicies.nvidia.com", policy.name)
    if policy and (name := policy.config_maps.get(found.key)) and fleet.catalog.offer(name):
        return fleet.cures.kubectl("describe", "configmap", "-n", namespace, name)
    return fleet.cures.kubectl("get", "configmaps", "-n", namespace)


def _by_its_pods(found: Flaw, node: Node, fleet: Fleet) -> Flaw:
    """An operand needs its validator only to start, so one that runs already goes on."""
    pods = (fleet.operand_pods[0] or {}).get(node.name, ())
    waiting = sorted(
        {
            str(pod.operand)
            for pod in pods
            if pod.operand in found.causes and pod.trouble and pod.trouble.symptom is Symptom.WAITING
            if not pod.is_initialised
        }
    )
    if waiting:
        problem = f'{found.key} is "false", and {", ".join(waiting)} cannot start without its files'
        return replace(found, severity=Severity.FAULT, problem=problem)
    return replace(found, severity=Severity.WARNING, problem=f"{found.problem}, at its next start")


def templates_of(fleet: Fleet) -> list[Template]:
    """With only the label sets that the fleet's selector selects."""
    selected = parse_selector(fleet.selector)
    return [
        replace(template, label_sets=label_sets)
        for resource in TEMPLATES
        for template in fleet.records(resource) or ()
        if (label_sets := tuple(filter(selected, template.label_sets)))
    ]


def pool_templates(survey: Fleet) -> Iterator[Problem]:
    templates = templates_of(survey)
    survey.pools = len(templates)
    for template in templates:
        resource, scope = template.resource, ["-n", template.namespace] if template.namespace else []
        command = survey.cures.kubectl("edit", f"{resource.plural}.{resource.group}", template.name, *scope)
        flaws = (each for labels in template.label_sets for each in _template_flaws(labels, survey))
        yield from dict.fromkeys(
            Problem(each.rule, each.severity, str(template), each.message, command, resource.kind)
            for each in _checked(survey, flaws)
        )


def _template_flaws(labels: Labels, fleet: Fleet) -> Iterator[Flaw]:
    nvidias = {key: value for key, value in labels.items() if key.startswith(NVIDIA_PREFIX)}
    yield from flaws_of(nvidias, None, fleet.catalog)
    for pause, keys in paused_keys(labels).items():
        problem = f"{', '.join(keys)} would start as {pause}, which no manager has laid"
        yield flaw(AuditRule.PAUSE_ABANDONED, keys[0], pause, problem, "take the pause out of the template")


def _checked(fleet: Fleet, flaws: Iterable[Flaw]) -> Iterator[Flaw]:
    for each in flaws:
        if each.severity is Severity.UNCHECKED:
            fleet.could_not_check(f"the names in {each.key}", each.cure)
        else:
            yield each
