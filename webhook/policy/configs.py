"""Rules on the labels that name a MIG, device plugin or vGPU config."""

from collections.abc import Iterator
from dataclasses import replace

from gpuconfig.catalog import Catalog, NameList
from gpuconfig.cluster_policy import READER_OF, ClusterPolicy, may_run, runs
from gpuconfig.outcomes import Severity
from gpuconfig.rules import PolicyRule
from gpulabels.keys import (
    CC_MODE,
    CC_MODE_STATE,
    MAX_VALUE_LENGTH,
    MIG_CONFIG,
    PLUGIN_CONFIG,
    Labels,
)
from gpulabels.managers import MANAGERS, Pause
from gpulabels.operands import ALL_OPERANDS, setting_of
from gpulabels.settings import CONFIG_KEYS, MIG_DISABLED
from kubeio.logs import shorten, shown
from webhook.policy.flaws import Flaw, flaw
from webhook.policy.mig import mig_flaws
from webhook.policy.spelling import nearest


def config_flaws(labels: Labels, node: str | None, catalog: Catalog) -> Iterator[Flaw]:
    for key in CONFIG_KEYS:
        is_read = runs(READER_OF[key], labels, catalog.policy)
        if is_read and (unusable := _unusable_map(key, labels, node, catalog)):
            yield unusable
        elif name := labels.get(key):
            yield from _named_config(key, name, labels, node, catalog)
        elif is_read:
            yield from _default_config(key, node, catalog)
    if (may_run if labels.get(PLUGIN_CONFIG) else runs)("device-plugin", labels, catalog.policy):
        yield from _plugin_config(labels, catalog)
    yield from _unread_vm_settings(labels, catalog)


def _unusable_map(key: str, labels: Labels, node: str | None, catalog: Catalog) -> Flaw | None:
    name = catalog.policy and catalog.policy.config_maps.get(key)
    if not name or catalog.doubt or not catalog.has_all_maps or catalog.names(key, node).names:
        return None
    if (offer := catalog.offer(name)) is None:
        state, cure = "is not in the operator's namespace", "create it there"
    elif key == PLUGIN_CONFIG:
        if offer.has_too_many_keys:
            return None
        state, cure = "is empty", "give it one key for each config"
    else:
        section = "mig-configs" if key == MIG_CONFIG else "vgpu-configs"
        state, cure = "holds no usable list", f"give it a key config.yaml with the section {section}"
    problem = f"ClusterPolicy gives {READER_OF[key]} the ConfigMap {shorten(name)}, which {state}"
    # The label's value is the cause, so that whoever names another config in vain is told.
    return flaw(PolicyRule.CONFIG_MAP_UNUSABLE, key, labels.get(key, ""), problem, cure)


def _named_config(key: str, name: str, labels: Labels, node: str | None, catalog: Catalog) -> Iterator[Flaw]:
    policy, offered = catalog.policy, catalog.names(key, node)
    if key == PLUGIN_CONFIG:
        if not may_run("device-plugin", labels, policy):
            return  # Another plugin may read the label, from a ConfigMap of its own.
        if policy and not catalog.doubt and key not in policy.config_maps:
            problem = f"{key} is {shown(name)}, which has no effect, as the device plugin has no ConfigMap"
            cure = "name one in ClusterPolicy's devicePlugin.config.name, or remove the label"
            yield flaw(PolicyRule.CONFIG_UNREAD, key, name, problem, cure, {key: None})
            return
    doubt = offered.doubt or _why_unread(READER_OF[key], labels, policy)
    yield from _unknown_name(key, name, replace(offered, doubt=doubt))
    if key == MIG_CONFIG:
        yield from mig_flaws(labels, name, offered, catalog)


def _why_unread(reader: str, labels: Labels, policy: ClusterPolicy | None) -> str:
    """Where the operator's manager has been switched off, one of the user's own may read the label."""
    is_off = labels.get(ALL_OPERANDS) == "false" or setting_of(labels, reader) not in ("", "true")
    if is_off or (policy and policy.why_disabled(reader)):
        return f"the operator's {reader} is off here, and another may have its own list"
    return ""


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
            yield flaw(rule, key, name, problem, cure, {key: likely[0]})


def _default_config(key: str, node: str | None, catalog: Catalog) -> Iterator[Flaw]:
    default, offered = catalog.policy and catalog.policy.default_config(key), catalog.names(key, node)
    if default and offered.names and not offered.doubt and default not in offered.names:
        likely = nearest(default[:MAX_VALUE_LENGTH], offered.names)
        problem = f"{key} is not set, and ClusterPolicy's default {shown(default)} is not in {offered.source}"
        cure = f"set the label, or mend the default; the nearest names are {', '.join(map(shorten, likely))}"
        yield flaw(PolicyRule.CONFIG_DEFAULT_UNKNOWN, key, default, problem, cure, {key: likely[0]})


def _plugin_config(labels: Labels, catalog: Catalog) -> Iterator[Flaw]:
    name, config = catalog.plugin_config(labels)
    if config.rejected:
        problem = f"the device plugin will not start on its config {shown(name)}, as {config.rejected}"
        yield flaw(PolicyRule.PLUGIN_CONFIG_REJECTED, PLUGIN_CONFIG, name, problem, "mend the config")
    elif config.ignored:
        problem = f"in the device plugin's config {shown(name)}, {config.ignored}"
        yield flaw(PolicyRule.PLUGIN_CONFIG_IGNORED, PLUGIN_CONFIG, name, problem, "mend the config")


def _unread_vm_settings(labels: Labels, catalog: Catalog) -> Iterator[Flaw]:
    if catalog.policy is None or catalog.doubt or labels.get(ALL_OPERANDS) == "false":
        return
    for manager in (MANAGERS[Pause.VGPU], MANAGERS[Pause.CC]):
        key, reader, value = manager.config_key, manager.hosts[0], labels.get(manager.config_key)
        is_in_effect = key == CC_MODE and value == labels.get(CC_MODE_STATE, "off")
        if value and not is_in_effect and not may_run(reader, labels, catalog.policy):
            problem = f"{key} is {shown(value)}, which nothing will apply, as {reader} does not run here"
            yield flaw(
                PolicyRule.CONFIG_UNREAD,
                key,
                value,
                problem,
                f"switch {reader} on, or remove the label",
                {key: None},
            )
