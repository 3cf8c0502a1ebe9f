"""Where a sketch of a pod will not do, because the answer turns on what only the whole pod can tell.

A sketch has no times, and so gets no grace. Grace only ever excuses, so a node that is sound without it is
sound. Any other node is judged again as if its sketched pods had only just started. If that changes nothing,
no real times would.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import msgspec

from gpulabels.keys import UPGRADE_STATE
from gpulabels.upgrade import UPGRADE_DONE
from gpuwarden.audit.finding import AuditFinding
from gpuwarden.audit.run import NODE_CHECKS
from gpuwarden.fleet.fleet import Doubts, Fleet
from gpuwarden.fleet.node_state import NodeState
from gpuwarden.objects.pod import OperandPod


def doubts_about(fleet: Fleet) -> Doubts:
    found = _findings(fleet)
    suspects = {
        view.name: view
        for view in fleet.views
        if view.name in found or view.service.state is not NodeState.SERVING
    }
    fresh = _just_started(fleet, set(suspects))
    excused = _findings(fresh)
    nodes = {
        view.name
        for view in fresh.views
        if view.service != suspects[view.name].service
        or _gists(excused.get(view.name, ())) != _gists(found.get(view.name, ()))
        # The proof of a pause reads its manager's containers, which admission may have changed.
        or view.node.has_pause
    }
    # The pace of an upgrade is told from when the new drivers became ready.
    is_upgrading = any(node.labels.get(UPGRADE_STATE, UPGRADE_DONE) != UPGRADE_DONE for node in fleet.nodes)
    return Doubts(nodes, ["driver"] if is_upgrading else [])


def _findings(fleet: Fleet) -> dict[str, list[AuditFinding]]:
    found = defaultdict(list)
    for each in (each for check in NODE_CHECKS for each in check(fleet)):
        if isinstance(each, AuditFinding) and each.kind == "Node":
            found[each.name].append(each)
    return found


def _gists(findings: Sequence[AuditFinding]) -> list[tuple[str, ...]]:
    return [(each.rule, each.severity, each.gist or each.message, each.cause) for each in findings]


def _just_started(fleet: Fleet, names: set[str]) -> Fleet:
    cluster, now = fleet.cluster, fleet.cluster.clock.now
    pods = {
        name: _started_at(now, pods) if name in names else pods for name, pods in (cluster.pods or {}).items()
    }
    stack = replace(cluster.stack, pods=_started_at(now, cluster.stack.pods))
    nodes = [node for node in fleet.nodes if node.name in names]
    return replace(fleet, nodes=nodes, cluster=replace(cluster, pods=pods, stack=stack))


def _started_at(now: datetime, pods: Sequence[OperandPod]) -> list[OperandPod]:
    return [
        msgspec.structs.replace(pod, created=now, ready_since=now) if pod.is_sketch else pod for pod in pods
    ]
