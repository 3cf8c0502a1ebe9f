"""Rules on a node's MIG layout: whether its GPUs can take it, and the device plugin can offer it."""

from collections.abc import Iterator

from gpuconfig.catalog import Catalog, NameList
from gpuconfig.cluster_policy import may_run, workload_of
from gpuconfig.mig_layouts import (
    Entries,
    Layout,
    LayoutEntry,
    kind_of,
    profiles_of,
    splits_only_some,
    variants_for,
)
from gpuconfig.outcomes import Severity
from gpuconfig.rules import PolicyRule
from gpulabels import keys
from gpulabels.keys import MIG_CONFIG, Labels, number_in
from gpulabels.mig import Model, as_published, published_profiles
from gpulabels.operands import ALL_OPERANDS, CONTAINER
from gpulabels.settings import MIG_DISABLED
from kubeio.logs import shorten, shown
from kubeio.objects import dig
from webhook.policy.flaws import Flaw, flaw

# The names that NVIDIA's default and generated lists both have, for when no list says.
_USUAL_LAYOUTS = {MIG_DISABLED: Layout.NONE, "all-balanced": Layout.MIXED}
_USUAL_ENTRIES = {"all-enabled": (LayoutEntry("", None, True, {}),)}
_TURN_OFF = {MIG_CONFIG: MIG_DISABLED}


def mig_flaws(labels: Labels, name: str, offered: NameList, catalog: Catalog) -> Iterator[Flaw]:
    layout = (
        kind_of(offered.entries[name])
        if name in offered.entries
        else _USUAL_LAYOUTS.get(name, Layout.UNIFORM)
    )
    if layout is Layout.NONE or name == MIG_DISABLED:
        return
    asked = f"{MIG_CONFIG} is {shown(name)}"
    if labels.get(keys.MIG_CAPABLE) == "false":
        problem = f'{asked}, but {keys.MIG_CAPABLE} is "false"'
        cure = f'remove the label, or set it to "{MIG_DISABLED}"'
        yield flaw(PolicyRule.MIG_NOT_CAPABLE, MIG_CONFIG, name, problem, cure, {MIG_CONFIG: None})
    entries = offered.entries.get(name) or _USUAL_ENTRIES.get(name, ())
    wanted, published = set(map(as_published, profiles_of(entries))), published_profiles(labels)
    is_in_effect = bool(published) and (published <= wanted or not entries)
    variants = variants_for(Model.of(labels), entries)
    if not variants and not is_in_effect:
        profiles = shorten(", ".join(sorted(profiles_of(entries))))
        model = shorten(labels.get(keys.GPU_PRODUCT, "").partition("-MIG-")[0])
        problem = f"{asked}, whose profiles ({profiles}) are for another GPU model than {model}"
        yield flaw(PolicyRule.MIG_OTHER_MODEL, MIG_CONFIG, name, problem, "choose a layout for this model")
    if not is_in_effect and _lacks_manager(labels, catalog):
        problem = f"{asked}, which nothing will apply, as mig-manager does not run here"
        cure = "switch mig-manager on, or remove the label"
        yield flaw(PolicyRule.CONFIG_UNREAD, MIG_CONFIG, name, problem, cure, {MIG_CONFIG: None})
    if may_run("device-plugin", labels, catalog.policy):
        if layout is Layout.MIXED:
            yield from _several_profiles(labels, name, catalog)
        if unoffered := _not_offered(labels, name, variants if entries else [], catalog):
            yield unoffered


def _lacks_manager(labels: Labels, catalog: Catalog) -> bool:
    is_managed = labels.get(ALL_OPERANDS) != "false" and workload_of(labels, catalog.policy) == CONTAINER
    return is_managed and not may_run("mig-manager", labels, catalog.policy)


def _several_profiles(labels: Labels, name: str, catalog: Catalog) -> Iterator[Flaw]:
    several, strategy = (
        f"{MIG_CONFIG} is {shown(name)}, a layout of several profiles",
        catalog.mig_strategy(labels),
    )
    if catalog.policy and catalog.policy.mig_strategy == "single":
        severity = Severity.WARNING if catalog.doubt else Severity.FAULT
        problem = f'{several}, but ClusterPolicy gives the device plugin the MIG strategy "single"'
        cure = 'choose a layout of one profile, or first set mig.strategy to "mixed" for the whole cluster'
    elif strategy == "single":
        severity = Severity.WARNING
        problem = f'{several}, but the device plugin\'s config has the MIG strategy "single"'
        cure = 'choose a layout of one profile, or a config with "mixed"'
    elif labels.get(keys.MIG_STRATEGY) == "single" and not _has_own_strategy(strategy, catalog):
        severity = Severity.WARNING
        problem = f'{several}, but {keys.MIG_STRATEGY} is "single"'
        cure = 'make sure that ClusterPolicy\'s mig.strategy is "mixed", and the label will follow'
    else:
        return
    yield Flaw(PolicyRule.MIG_STRATEGY, severity, MIG_CONFIG, frozenset([name]), problem, cure, _TURN_OFF)


def _has_own_strategy(strategy: str, catalog: Catalog) -> bool:
    """The node's label is GFD's, and says nothing of a plugin that has been given another strategy."""
    return catalog.policy is not None and strategy not in ("", dig(catalog.policy.spec, "mig", "strategy"))


def _not_offered(labels: Labels, name: str, variants: list[Entries], catalog: Catalog) -> Flaw | None:
    """Only what holds whichever of the layout's filters the node meets."""
    asked, strategy = f"{MIG_CONFIG} is {shown(name)}", catalog.mig_strategy(labels)
    # Under `single`, the count is of instances once the GPUs are split.
    gpus = 0 if "-MIG-" in labels.get(keys.GPU_PRODUCT, "") else number_in(labels, keys.GPU_COUNT)
    is_partial = bool(variants) and all(splits_only_some(each, gpus) for each in variants)
    if strategy == "single" and is_partial:
        rule, cure = PolicyRule.MIG_ON_SOME_GPUS, "choose a layout that gives every GPU the same profile"
        problem = (
            f'{asked}, which splits only some GPUs, and then the device plugin will not start under "single"'
        )
    elif variants and not is_partial and all(_is_empty(each) for each in variants):
        rule, cure = PolicyRule.MIG_NO_INSTANCES, f'choose a layout with instances, or "{MIG_DISABLED}"'
        problem = f"{asked}, which turns MIG on with no instances, so no GPU can be offered"
    elif strategy == "none":
        rule, cure = (
            PolicyRule.MIG_UNDER_NONE,
            f'set it to "{MIG_DISABLED}", unless the strategy is to change',
        )
        problem = f'{asked}, but under the MIG strategy "none" the device plugin offers no MIG instance'
    else:
        return None
    # Under `none` the instances may be in use by other means, so no command removes them.
    return flaw(
        rule, MIG_CONFIG, name, problem, cure, None if rule is PolicyRule.MIG_UNDER_NONE else _TURN_OFF
    )


def _is_empty(variant: Entries) -> bool:
    return not profiles_of(variant) and all(entry.is_enabled for entry in variant)
