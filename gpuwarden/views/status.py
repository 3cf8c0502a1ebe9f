"""The fleet summed up by pool, as JSON or on one screen."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from gpuconfig.settings.pools import DeclaredPool
from gpulabels import keys
from gpulabels.agent import PRODUCT_LABEL
from gpulabels.managers import FAILED
from gpulabels.upgrade import UPGRADE_DONE
from gpuwarden.audit.run import Audit
from gpuwarden.audit.upgrades import upgrade_counts
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.node_state import NodeState, Service
from gpuwarden.fleet.quarantine import seems_closed_by
from gpuwarden.objects.node import Node
from gpuwarden.rollout.pools import drift_of, pools_of
from gpuwarden.views.audit import not_checked_json, service_json
from gpuwarden.views.repairs import repair_in_brief, repairs_among
from gpuwarden.views.rollout import rollout_in_brief, rollouts_of
from gpuwarden.views.terminal import STATE_STYLES, counted, plain, say, section, table
from gpuwarden.views.upgrade import blocked_slots, time_left_in_words, upgrade_progress
from kubeio.objects import Json

_FORMAT_VERSION = 1
_POOL_LABELS = (
    "karpenter.sh/nodepool",
    "eks.amazonaws.com/nodegroup",
    "alpha.eksctl.io/nodegroup-name",
    "cloud.google.com/gke-nodepool",
    "kubernetes.azure.com/agentpool",
    "agentpool",
    "doks.digitalocean.com/node-pool",
    "kops.k8s.io/instancegroup",
)
_NO_POOL = "(none)"
# Each state has a mark of its own, so that the map reads without colour.
_MARKS = {
    NodeState.SERVING: "#",
    NodeState.OPTED_OUT: "-",
    NodeState.UNKNOWN: "?",
    NodeState.STARTING: "s",
    NodeState.CORDONED: "c",
    NodeState.CLOSED: "=",
    NodeState.UPGRADING: "u",
    NodeState.PAUSED: "p",
    NodeState.DEGRADED: "!",
    NodeState.PARTLY_SERVING: "%",
    NodeState.NOT_SERVING: "X",
    NodeState.FAILED: "F",
}
_MOST_CELLS = 500
_BAR_WIDTH = 40
_MOST_POOLS = 12
_MOST_CAUSES = 5
_MOST_VALUES = 2
_NOT_EXPECTED_TO_SERVE = (NodeState.OPTED_OUT, NodeState.UNKNOWN)

Member = tuple[Node, Service]


def pool_of(node: Node, by: str = "", declared: Sequence[DeclaredPool] = ()) -> str:
    labels = node.all_labels
    if by:
        return labels.get(by) or _NO_POOL
    if found := pools_of(labels, declared):
        return " + ".join(each.name for each in found)
    product = labels.get(keys.GPU_PRODUCT) or labels.get(PRODUCT_LABEL, "")
    model = product.removesuffix("-SHARED").partition("-MIG-")[0]
    return next(filter(None, map(labels.get, _POOL_LABELS)), model or _NO_POOL)


def status_of(audit: Audit, by: str = "") -> Json:
    fleet, services, faults = audit.fleet, audit.services(), audit.faults
    members = [(node, services[node.name]) for node in sorted(fleet.nodes, key=lambda node: node.name)]
    pools: dict[str, list[Member]] = {}
    for member in members:
        pools.setdefault(pool_of(member[0], by, fleet.cluster.pools), []).append(member)
    rules: dict[str, set[str]] = {}
    for each in audit.findings:
        for name in (each.name,) if each.kind == "Node" else each.costs:
            rules.setdefault(name, set()).add(each.rule)
    return {
        "version": _FORMAT_VERSION,
        "total": totals_of(members, fleet),
        "pools": [
            {"name": name, **totals_of(pool, fleet), "members": [_member(each, rules) for each in pool]}
            for name, pool in sorted(pools.items())
        ],
        "causes": _causes(members),
        "upgrade": upgrade_counts(fleet.nodes),
        "driverUpgrade": upgrade_progress(fleet),
        "rollouts": [
            each
            for each in rollouts_of(fleet.views, fleet.cluster.clock.now, {}, {})
            if each["state"] != "done"
        ],
        "repairs": repairs_among(fleet.nodes),
        "faults": faults,
        "warnings": audit.warnings,
        **not_checked_json(audit.not_checked),
    }


def totals_of(members: Sequence[Member], fleet: Fleet) -> Json:
    """A node has just one state, but can be failed, closed, paused, upgrading and cordoned at once."""
    nodes, services = [node for node, _ in members], [service for _, service in members]
    states = Counter(service.state for service in services)
    out = Counter(
        each.state for each in services if not each.serves and each.state not in _NOT_EXPECTED_TO_SERVE
    )
    return {
        "nodes": len(nodes),
        "serving": sum(service.serves for service in services),
        "gpusPresent": sum(service.supply.present or 0 for service in services),
        "gpusOnOffer": sum(service.gpus_on_offer for service in services),
        "nodesWithUnknownGpuCount": sum(
            each.supply.present is None and each.state is not NodeState.OPTED_OUT for each in services
        ),
        "failed": sum(node.has_failed for node in nodes),
        "closed": sum(bool(seems_closed_by(node)) for node in nodes),
        "drifted": sum(bool(drift_of(node, fleet.cluster.pools)) for node in nodes),
        "paused": sum(bool(fleet.of(node).holds) for node in nodes),
        "upgrading": sum(node.is_upgrading for node in nodes),
        "cordoned": sum(node.is_cordoned for node in nodes),
        "states": {state: states[state] for state in NodeState if states[state]},
        "outOfService": {state: out[state] for state in reversed(NodeState) if out[state]},
        "driverVersions": _tally([node.driver_version for node in nodes]),
        "migLayouts": _tally(list(map(_layout, nodes))),
    }


def _member(member: Member, rules: Mapping[str, set[str]]) -> Json:
    node, service = member
    return {
        "name": node.name,
        **service_json(service),
        "serves": service.serves,
        "cause": service.cause or None,
        "rules": sorted(rules.get(node.name, ())),
    }


def _causes(members: Sequence[Member]) -> list[Json]:
    """The commonest first."""
    names: dict[str, list[str]] = {}
    for node, service in members:
        if service.cause:
            names.setdefault(service.cause, []).append(node.name)
    return [
        {"cause": cause, "nodes": nodes}
        for cause, nodes in sorted(names.items(), key=lambda each: -len(each[1]))
    ]


def _layout(node: Node) -> str:
    """After a failed change, nothing says which layout is in force."""
    has_failed = node.labels.get(keys.MIG_CONFIG_STATE) == FAILED
    return "(change failed)" if has_failed else node.labels.get(keys.MIG_CONFIG, "")


def _tally(values: Sequence[str]) -> dict[str, int]:
    return dict(Counter(filter(None, values)).most_common())


def print_status(console: Console, status: Json) -> None:
    total = status["total"]
    headline = (
        f"{total['serving']:,} of {counted(total['nodes'], 'GPU node')} serving, "
        f"{total['gpusOnOffer']:,} of {counted(total['gpusPresent'], 'GPU')} on offer."
    )
    say(console, headline, "bold")
    if unknown := total["nodesWithUnknownGpuCount"]:
        say(console, f"The number of GPUs is not known for {counted(unknown, 'node')}.")
    # The worst are kept where there are too many for a screen.
    pools = sorted(status["pools"], key=lambda pool: pool["serving"] - pool["nodes"])[:_MOST_POOLS]
    if pools := sorted(pools, key=lambda pool: pool["name"]):
        say(console)
        console.print(_pool_table(pools))
        if hidden := len(status["pools"]) - len(pools):
            say(console, f"and {counted(hidden, 'more pool')} (-o json)")
        say(console)
        console.print(_map(pools, console.width, as_bars=total["nodes"] > _MOST_CELLS))
        console.print(Text("   ").join(_legend(state, count) for state, count in total["states"].items()))
    section(console, "Commonest causes", map(_cause, status["causes"][:_MOST_CAUSES]))
    if status["upgrade"].keys() - {UPGRADE_DONE}:
        states, progress = (
            (f"{count:,} {state}" for state, count in status["upgrade"].items()),
            status["driverUpgrade"],
        )
        details = (
            [time_left_in_words(progress["secondsLeft"]).strip(), *blocked_slots(progress)]
            if progress
            else []
        )
        section(console, "Driver upgrade", filter(None, [", ".join(states), *details]))
    rollouts = (f"{each['pool']}: {each['target']}: {rollout_in_brief(each)}" for each in status["rollouts"])
    section(console, "Repairs", (f"{each['node']}: {repair_in_brief(each)}" for each in status["repairs"]))
    section(console, "Rollouts", rollouts)
    drifted = (each for each in status["pools"] if each["drifted"])
    section(
        console,
        "Drift",
        (f"{each['name']}: {counted(each['drifted'], 'node')} without the pool's labels" for each in drifted),
    )
    section(console, "Not checked", status["notChecked"])
    say(console)
    found = f"{counted(status['faults'], 'fault')}, {counted(status['warnings'], 'warning')}"
    say(
        console,
        f"{found}. `gpuwarden audit` lists them." if status["faults"] or status["warnings"] else f"{found}.",
    )


def _pool_table(pools: Sequence[Json]) -> Table:
    rows = table("Pool", "Serving", "GPUs on offer", "Out of service", "Drivers", "MIG layouts")
    for pool in pools:
        rows.add_row(
            plain(pool["name"], style="cyan"),
            f"{pool['serving']:,} of {pool['nodes']:,}",
            f"{pool['gpusOnOffer']:,} of {pool['gpusPresent']:,}",
            ", ".join(f"{count:,} {state}" for state, count in pool["outOfService"].items()),
            plain(_commonest(pool["driverVersions"])),
            plain(_commonest(pool["migLayouts"])),
        )
    return rows


def _commonest(counts: Mapping[str, int]) -> str:
    shown = [f"{value} ({count:,})" if len(counts) > 1 else value for value, count in counts.items()]
    hidden = len(shown) - _MOST_VALUES
    return ", ".join(shown[:_MOST_VALUES]) + (f", {hidden} more" if hidden > 0 else "")


def _map(pools: Sequence[Json], width: int, as_bars: bool) -> RenderableType:
    rows = []
    for pool in pools:
        states = _bar(pool["states"]) if as_bars else [member["state"] for member in pool["members"]]
        cells = Text.assemble(*((_MARKS[state], STATE_STYLES[state]) for state in states))
        rows.append((plain(pool["name"], style="cyan"), cells))
    if max(name.cell_len for name, _ in rows) > width // 2:
        return Group(*chain.from_iterable(rows))
    grid = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for row in rows:
        grid.add_row(*row)
    return grid


def _bar(counts: Mapping[NodeState, int]) -> list[NodeState]:
    """Every state gets a cell, so that one failed node among thousands shows."""
    total = sum(counts.values())
    widths = Counter({state: max(1, count * _BAR_WIDTH // total) for state, count in counts.items()})
    widths[widths.most_common(1)[0][0]] += _BAR_WIDTH - widths.total()
    return list(widths.elements())


def _legend(state: NodeState, count: int) -> Text:
    return Text.assemble((_MARKS[state], STATE_STYLES[state]), f" {state} {count:,}")


def _cause(cause: Json) -> str:
    nodes = cause["nodes"]
    examples = ", ".join(nodes if len(nodes) <= 2 else [*nodes[:2], "..."])
    return f"{counted(len(nodes), 'node')}: {cause['cause']} ({examples})"
