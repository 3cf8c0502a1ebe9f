"""The fleet summed up by pool, for `status`."""

from collections import Counter
from collections.abc import Sequence

from gpulabels import keys
from gpulabels.agent import PRODUCT_LABEL
from gpuwarden.audit.finding import Problem
from gpuwarden.audit.run import count_faults
from gpuwarden.audit.upgrades import upgrade_counts
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.node_state import NodeState, Service, is_upgrading, services_of
from gpuwarden.fleet.quarantine import seems_closed_by
from gpuwarden.objects.node import Node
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
_DRIVER_VERSION = "nvidia.com/cuda.driver-version.full"
_OLD_DRIVER_VERSION = tuple(f"nvidia.com/cuda.driver.{part}" for part in ("major", "minor", "rev"))

Member = tuple[Node, Service]


def pool_of(node: Node, by: str = "") -> str:
    labels = node.all_labels
    if by:
        return labels.get(by) or _NO_POOL
    product = labels.get(keys.GPU_PRODUCT) or labels.get(PRODUCT_LABEL, "")
    model = product.removesuffix("-SHARED").partition("-MIG-")[0]
    return next(filter(None, map(labels.get, _POOL_LABELS)), model or _NO_POOL)


def status_of(fleet: Fleet, problems: Sequence[Problem], by: str = "") -> Json:
    services = services_of(fleet, problems)
    members = [(node, services[node.name]) for node in sorted(fleet.nodes, key=lambda node: node.name)]
    pools: dict[str, list[Member]] = {}
    for member in members:
        pools.setdefault(pool_of(member[0], by), []).append(member)
    faults = count_faults(problems)
    return {
        "version": _FORMAT_VERSION,
        "total": totals_of(members, fleet),
        "pools": [
            {"name": name, **totals_of(pool, fleet), "members": list(map(_member, pool))}
            for name, pool in sorted(pools.items())
        ],
        "causes": _causes(members),
        "upgrade": upgrade_counts(fleet.nodes),
        "faults": faults,
        "warnings": len(problems) - faults,
        "notChecked": list(fleet.unchecked),
    }


def totals_of(members: Sequence[Member], fleet: Fleet) -> Json:
    """A node has just one state, but can be failed, closed, paused, upgrading and cordoned at once."""
    nodes, services = [node for node, _ in members], [service for _, service in members]
    states = Counter(service.state for service in services)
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
        "paused": sum(bool(fleet.holds.get(node.name)) for node in nodes),
        "upgrading": sum(map(is_upgrading, nodes)),
        "cordoned": sum(node.is_cordoned for node in nodes),
        "states": {state: states[state] for state in NodeState if states[state]},
        "driverVersions": _tally([_driver_version(node) for node in nodes]),
        "migLayouts": _tally([node.labels.get(keys.MIG_CONFIG, "") for node in nodes]),
    }


def _member(member: Member) -> Json:
    node, service = member
    return {
        "name": node.name,
        "state": service.state,
        "cause": service.cause or None,
        "gpusPresent": service.supply.present,
        "gpusOnOffer": service.gpus_on_offer,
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


def _driver_version(node: Node) -> str:
    return node.labels.get(_DRIVER_VERSION) or ".".join(
        filter(None, map(node.labels.get, _OLD_DRIVER_VERSION))
    )


def _tally(values: Sequence[str]) -> dict[str, int]:
    return dict(Counter(filter(None, values)).most_common())
