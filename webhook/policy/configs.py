"""Rules on the labels that name a MIG, device plugin or vGPU config."""

from collections.abc import Iterator

from gpulabels.keys import MAX_VALUE_LENGTH, MIG_CAPABLE, MIG_CONFIG, MIG_STRATEGY, Labels
from gpulabels.settings import CONFIG_KEYS, MIG_DISABLED
from kubeio.logs import shorten
from webhook.findings import shown
from webhook.outcomes import Severity
from webhook.policy.catalog import Catalog, NameList
from webhook.policy.configmaps import Layout
from webhook.policy.flaws import Flaw
from webhook.policy.spelling import nearest
from webhook.rules import PolicyRule

# The names that NVIDIA's default and generated lists both have, for when no list says.
_USUAL_LAYOUTS = {MIG_DISABLED: Layout.NONE, "all-balanced": Layout.MIXED}


def config_flaws(labels: Labels, node: str | None, catalog: Catalog) -> Iterator[Flaw]:
    for key in CONFIG_KEYS:
        if name := labels.get(key):
            offered = catalog.names(key, node)
            yield from _unknown_name(key, name, offered)
            if key == MIG_CONFIG:
                layout = offered.layouts.get(name) or _USUAL_LAYOUTS.get(name, Layout.UNIFORM)
                yield from _mig_layout(labels, name, layout, catalog)


def _unknown_name(key: str, name: str, offered: NameList) -> Iterator[Flaw]:
    rule, causes = PolicyRule.UNKNOWN_CONFIG, frozenset([name])
    if offered.names is None:
        if (key, name) != (MIG_CONFIG, MIG_DISABLED):
            problem = f"{key} is {shown(name)}, which cannot be checked"
            yield Flaw(rule, Severity.UNCHECKED, key, causes, problem, offered.doubt)
    elif name not in offered.names:
        likely = nearest(name[:MAX_VALUE_LENGTH], offered.names)
        problem = f"{key} is {shown(name)}, which is not in {offered.source}"
        cure = f"the nearest names are {', '.join(map(shorten, likely))}"
        if offered.doubt:  # The name may be right, so another is no fix.
            problem += f" (it may be incomplete, as {offered.doubt})"
            yield Flaw(rule, Severity.WARNING, key, causes, problem, cure)
        else:
            yield Flaw(rule, Severity.FAULT, key, causes, problem, cure, {key: likely[0]})


def _mig_layout(labels: Labels, name: str, layout: Layout, catalog: Catalog) -> Iterator[Flaw]:
    if layout is Layout.NONE or name == MIG_DISABLED:
        return
    causes = frozenset([name])
    if labels.get(MIG_CAPABLE) == "false":
        problem = f'{MIG_CONFIG} is {shown(name)}, but {MIG_CAPABLE} is "false"'
        cure = f'remove the label, or set it to "{MIG_DISABLED}"'
        yield Flaw(
            PolicyRule.MIG_NOT_CAPABLE, Severity.FAULT, MIG_CONFIG, causes, problem, cure, {MIG_CONFIG: None}
        )
    if layout is not Layout.MIXED:
        return
    several = f"{MIG_CONFIG} is {shown(name)}, a layout of several profiles"
    if catalog.policy and catalog.policy.mig_strategy == "single":
        severity = Severity.WARNING if catalog.doubt else Severity.FAULT
        problem = f'{several}, but ClusterPolicy\'s mig.strategy is "single"'
        cure = 'choose a layout of one profile, or first set that to "mixed" for the whole cluster'
    elif labels.get(MIG_STRATEGY) == "single":
        severity = Severity.WARNING
        problem = f'{several}, but {MIG_STRATEGY} is "single"'
        cure = 'make sure that ClusterPolicy\'s mig.strategy is "mixed", and the label will follow'
    else:
        return
    yield Flaw(PolicyRule.MIG_STRATEGY, severity, MIG_CONFIG, causes, problem, cure)
