"""What is wrong in the declared pools and in the ConfigMaps of configs, and which nodes have drifted."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import permutations

from gpuconfig.catalog import Catalog
from gpuconfig.cluster_policy import READER_OF, SECTION_OF, ClusterPolicy
from gpuconfig.config_faults import faults_in, plugin_configs_in
from gpuconfig.outcomes import Severity
from gpuconfig.rules import AuditRule, ConfigMapRule, PolicyRule
from gpuconfig.settings.pools import DeclaredPool
from gpulabels import keys
from gpuwarden.audit.facts import label_facts
from gpuwarden.audit.finding import AuditFinding, Findings, finding, warning
from gpuwarden.fleet.fleet import Fleet, NodeView, NotChecked
from gpuwarden.objects.kinds import NODE_POOLS
from gpuwarden.objects.rollout_record import as_arguments, rollout_on
from gpuwarden.rollout.pools import configs_of, contradicted_by, node_pool_of, pools_of
from gpuwarden.rollout.review import differing, objections_to
from kubeio.logs import named, shown
from webhook.policy.judge import flaws_of

_POOL = "Pool"
_MEND = "# mend the pool in the values"
_REPLACES = "Editing the NodePool's template makes Karpenter replace all of its nodes"


def drift(fleet: Fleet) -> Findings:
    for view in fleet.views:
        pools, record = pools_of(view.node.all_labels, fleet.cluster.pools), rollout_on(view.node)
        declared = pools[0].labels if len(pools) == 1 else {}
        if len(pools) > 1:
            message = (
                f"it is in the pools {named([each.name for each in pools])}, so none is rolled out on it"
            )
            command, names = "# narrow a selector in the values", [each.name for each in pools]
            yield finding(AuditRule.POOL_OVERLAP, view.name, message, command, facts={"pools": names})
        elif (lacks := differing(view.node, declared)) and not (record and record.is_open):
            command = view.cures.gpuwarden(
                "rollout", "start", "-l", pools[0].as_selector, *as_arguments(declared).split()
            )
            message = f"its pool {pools[0].name} declares {as_arguments(lacks)}, and {_has(view, lacks)}"
            facts = {"pool": pools[0].name, "declared": lacks, **label_facts(view.labels, *lacks)}
            yield finding(AuditRule.POOL_DRIFT, view.name, message, command, facts=facts)
        if template := node_pool_of(view.node, fleet.templates):
            # Where a declared pool has a say, the NodePool is blamed once, and not each of its nodes.
            given = {key: value for key, value in configs_of(template).items() if key not in declared}
            if lacks := differing(view.node, given):
                message = (
                    f"its NodePool {template} gives new nodes {as_arguments(lacks)}, and {_has(view, lacks)}"
                )
                yield finding(
                    AuditRule.NODE_POOL_DRIFT,
                    view.name,
                    f"{message}. {_REPLACES}",
                    view.cures.edit(template),
                    facts={"pool": str(template), "declared": lacks, **label_facts(view.labels, *lacks)},
                )


def _has(view: NodeView, lacks: Mapping[str, str | None]) -> str:
    def one(key: str) -> str:
        setter = view.node.config_setters.get(key)
        return (
            shown(view.labels[key]) + (f" from {setter}" if setter else "")
            if key in view.labels
            else "no such label"
        )

    return f"it has {' and '.join(map(one, sorted(lacks)))}"


def declared_pools(fleet: Fleet) -> Findings:
    pools = fleet.cluster.pools
    for pool in pools:
        members = [view for view in fleet.views if pool.selects(view.node.all_labels)]
        yield from dict.fromkeys(
            _on_nodes(pool, members) if members else _by_itself(pool, fleet.cluster.catalog)
        )
        for template in fleet.templates:
            is_its = template.resource is NODE_POOLS and pool.selects(template.label_sets[0])
            if is_its and (rival := contradicted_by(template, pool.labels)):
                message = (
                    f"it sets {as_arguments(rival)}, against the pool {pool.name}, so its nodes are left "
                    f"alone. {_REPLACES}"
                )
                yield finding(
                    AuditRule.NODE_POOL_DRIFT,
                    str(template),
                    message,
                    fleet.cluster.cures.edit(template),
                    NODE_POOLS.kind,
                )
    for narrow, wide in permutations(() if fleet.nodes else pools, 2):
        if wide.selects(narrow.selector):
            yield finding(
                AuditRule.POOL_OVERLAP,
                narrow.name,
                f"each of its nodes is in the pool {wide.name} too",
                _MEND,
                _POOL,
            )


def _on_nodes(pool: DeclaredPool, members: list[NodeView]) -> Iterator[AuditFinding]:
    """A node that has the labels already is judged by itself."""
    for view in (each for each in members if differing(each.node, pool.labels)):
        for objection in objections_to(pool.labels, view):
            if objection.is_refusal:
                rule = objection.rule or PolicyRule.PLUGIN_CONFIG_REJECTED
                yield AuditFinding(rule, Severity.FAULT, pool.name, objection.message, _MEND, _POOL)


def _by_itself(pool: DeclaredPool, catalog: Catalog) -> Findings:
    for key, name in pool.labels.items():
        known = catalog if catalog.policy else _guessed(catalog, key, name)
        for flaw in (
            each for each in flaws_of({**pool.selector, **pool.labels}, None, known) if each.key == key
        ):
            if flaw.severity is Severity.UNCHECKED:
                yield NotChecked(f"the pools' names in {key}", flaw.cure)
            else:
                yield AuditFinding(flaw.rule, flaw.severity, pool.name, flaw.message, _MEND, _POOL)


def _guessed(catalog: Catalog, key: str, config: str) -> Catalog:
    """In git a ClusterPolicy is usually a chart's values. So take a ConfigMap that looks right."""
    lists = {
        name: offer.mig if key == keys.MIG_CONFIG else offer.keys * bool(plugin_configs_in(offer))
        for name, offer in catalog.maps.items()
    }
    if not (found := sorted((config not in names, name) for name, names in lists.items() if names)):
        return catalog
    spec = {SECTION_OF[READER_OF[key]][0]: {"config": {"name": found[0][1]}}}
    return replace(catalog, policy=ClusterPolicy.active([{"spec": spec}]))


def config_maps(fleet: Fleet) -> Findings:
    """A config that a node or a pool uses is reported there. In a fleet, any other does no harm yet."""
    catalog, cures = fleet.cluster.catalog, fleet.cluster.cures
    used = {catalog.plugin_config(node.labels)[0] for node in fleet.nodes}
    used |= {pool.labels.get(keys.PLUGIN_CONFIG, "") for pool in fleet.cluster.pools}
    for name, offer in sorted(catalog.maps.items()):
        # Thousands of nodes may each have a list of layouts, which holds nothing else.
        for fault in () if offer.mig else faults_in(name, offer, catalog.policy):
            if fault.config not in used if fault.config else not fleet.nodes:
                make = finding if fault.is_fatal and not fleet.nodes else warning
                command = cures.kubectl("edit", "configmap", "-n", cures.namespace, name)
                yield make(ConfigMapRule.CONFIG_INVALID, name, fault.message, command, "ConfigMap")
