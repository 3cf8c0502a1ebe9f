"""Whether the operator's DaemonSets get past our taints.

One node with a hard taint that the driver's DaemonSet does not tolerate stalls driver upgrades everywhere.
"""

from collections.abc import Sequence

from gpulabels.controller import HARD
from gpulabels.keys import UPGRADE_STATE
from gpuwarden.fleet.cluster import Cluster
from gpuwarden.objects.node import Node
from gpuwarden.objects.records import DaemonSet
from gpuwarden.objects.taints import Taint
from kubeio.logs import shorten


def intolerant(daemon_sets: Sequence[DaemonSet], taint: Taint) -> list[str]:
    return sorted(each.name for each in daemon_sets if not taint.is_tolerated_by(each.tolerations))


def values_to_add(key: str) -> str:
    return (
        f"add {{key: {key}, operator: Exists}} to the GPU Operator's values daemonsets.tolerations (keep "
        "nvidia.com/gpu in that list) and node-feature-discovery.worker.tolerations, and to spec.tolerations "
        "of each NVIDIADriver"
    )


def not_tolerated_by(names: Sequence[str]) -> str:
    named = shorten(", ".join(names), 200)
    return f"the DaemonSet {named} does not" if len(names) == 1 else f"the DaemonSets {named} do not"


def why_not_hard(cluster: Cluster, node: Node, key: str) -> str:
    """Empty if a `NoSchedule` taint with this key is proven safe for the operator."""
    namespace, policy = cluster.operator.namespace, cluster.policy
    if cluster.daemon_sets is None:
        return "the operator's DaemonSets are not known"
    if policy and (actual := policy.status.get("namespace")) and actual != namespace:
        return f"the operator runs in {shorten(str(actual))}, and operatorNamespace is {namespace}"
    if not cluster.daemon_sets and UPGRADE_STATE in node.labels:
        return f"the operator upgrades drivers, but has no DaemonSet in {namespace}: check operatorNamespace"
    if names := intolerant(cluster.daemon_sets, Taint(key, "", HARD)):
        return f"{not_tolerated_by(names)} tolerate it: {values_to_add(key)}"
    return ""
