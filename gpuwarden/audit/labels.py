"""The policy's rules over nodes and over the templates that nodes are born from."""

from collections.abc import Iterator
from dataclasses import replace

from gpuconfig.catalog import Catalog
from gpuconfig.outcomes import Severity
from gpuconfig.rules import AuditRule, PolicyRule
from gpulabels.deploy import paused_keys
from gpulabels.keys import NVIDIA_PREFIX, Labels
from gpuwarden.audit.finding import AuditFinding, Findings
from gpuwarden.fleet.fleet import Fleet, NodeView, NotChecked
from gpuwarden.objects.pod_status import Symptom
from webhook.policy.flaws import Flaw, flaw
from webhook.policy.judge import flaws_of


def node_labels(view: NodeView) -> Findings:
    for found in view.flaws:
        command = view.cures.relabel(view.name, found.fix) if found.fix else _look_at_config(found, view)
        if found.rule == PolicyRule.VALIDATOR_NEEDED:
            found = _by_its_pods(found, view)
        yield _as_finding(found, view.name, command, "Node")


def _look_at_config(found: Flaw, view: NodeView) -> str:
    policy, namespace = view.policy, view.cures.namespace
    if policy and found.rule == PolicyRule.MIG_UNDER_NONE:
        return view.cures.kubectl("describe", "clusterpolicies.nvidia.com", policy.name)
    if policy and (name := policy.config_maps.get(found.key)) and view.cluster.catalog.offer(name):
        return view.cures.kubectl("describe", "configmap", "-n", namespace, name)
    return view.cures.kubectl("get", "configmaps", "-n", namespace)


def _by_its_pods(found: Flaw, view: NodeView) -> Flaw:
    """An operand needs its validator only to start, so one that runs already goes on."""
    pods = view.pods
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


def pool_templates(fleet: Fleet) -> Findings:
    for template in fleet.templates:
        command, kind = fleet.cluster.cures.edit(template), template.resource.kind
        flaws = (
            each for labels in template.label_sets for each in _template_flaws(labels, fleet.cluster.catalog)
        )
        yield from dict.fromkeys(_as_finding(each, str(template), command, kind) for each in flaws)


def _as_finding(found: Flaw, name: str, command: str, kind: str) -> AuditFinding | NotChecked:
    if found.severity is Severity.UNCHECKED:
        return NotChecked(f"the names in {found.key}", found.cure)
    facts = {"key": found.key, "atFault": sorted(found.causes), "fix": dict(found.fix) or None}
    return AuditFinding(found.rule, found.severity, name, found.message, command, kind, facts=facts)


def _template_flaws(labels: Labels, catalog: Catalog) -> Iterator[Flaw]:
    nvidias = {key: value for key, value in labels.items() if key.startswith(NVIDIA_PREFIX)}
    yield from flaws_of(nvidias, None, catalog)
    for pause, keys in paused_keys(labels).items():
        problem = f"{', '.join(keys)} would start as {pause}, which no manager has laid"
        yield flaw(AuditRule.PAUSE_ABANDONED, keys[0], pause, problem, "take the pause out of the template")
