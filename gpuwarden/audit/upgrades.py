"""Driver upgrades that cannot go on: who holds each slot, and what blocks it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from gpuconfig.rules import AuditRule
from gpulabels.controller import WAS_CORDONED_ANNOTATION
from gpulabels.keys import UPGRADE_STATE
from gpulabels.upgrade import SKIP_LABEL, UPGRADE_FAILED, UPGRADE_REQUIRED, UPGRADE_STATES
from gpuwarden.audit.finding import Problem, problem, warning
from gpuwarden.audit.operands import describe
from gpuwarden.fleet.clock import PATIENCE, in_utc
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.node_state import is_upgrading
from gpuwarden.fleet.operand_chain import Chain
from gpuwarden.objects.kinds import BUDGETS
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import Workload
from gpuwarden.objects.records import Budget
from gpuwarden.objects.selectors import SelectorError, parse_selector, selects
from kubeio.objects import Json, dig, mapping

_WAITS_FOR_JOBS, _DELETES_PODS, _DRAINS = "wait-for-jobs-required", "pod-deletion-required", "drain-required"
_MOST_NAMED = 5
_RULE = AuditRule.UPGRADE_STALLED

Blocked = tuple[Callable[..., Problem], str, str, str]
"""What makes a finding of the right severity, the obstacle in brief and in full, and a command to see it."""


def upgrade_counts(nodes: Sequence[Node]) -> dict[str, int]:
    """The number of nodes in each state, in the order of an upgrade."""
    counts = Counter(node.labels.get(UPGRADE_STATE) for node in nodes)
    return {state: counts[state] for state in UPGRADE_STATES if counts[state]}


def upgrades(fleet: Fleet) -> Iterator[Problem]:
    holders = [node for node in fleet.nodes if is_upgrading(node)]
    counts = ", ".join(f"{count} {state}" for state, count in upgrade_counts(fleet.nodes).items())
    summary = f". The fleet has {counts}" if fleet.is_whole else ""
    emptying = {
        node.name
        for node in holders
        if node.labels[UPGRADE_STATE] in (_WAITS_FOR_JOBS, _DELETES_PODS, _DRAINS)
        and not fleet.clock.is_recent(_cordoned_for_it(node))
    }
    workloads = fleet.workloads_on(emptying) if emptying else {}
    if workloads is None:
        fleet.could_not_check(
            "whether jobs hold up the driver upgrade", "the pods on its nodes are not known"
        )
    for node in holders:
        pods = (workloads or {}).get(node.name, ())
        if (
            blocked := _by_operand(node, fleet)
            or _by_workloads(node, pods, fleet)
            or _by_nothing_seen(node, fleet)
        ):
            make, brief, what, command = blocked
            since = f" since {in_utc(start)}" if (start := _held_since(node, fleet)) else ""
            message = (
                f"it has held an upgrade slot{since}, and is in {node.labels[UPGRADE_STATE]}: {what}{summary}"
            )
            cause = f"its driver upgrade is {'stalled' if make is problem else 'held up'}: {brief}"
            yield replace(make(_RULE, node.name, message, command), cause=cause)
    if not holders:
        yield from _blocked_queue(fleet, summary)


def _by_operand(node: Node, fleet: Fleet) -> Blocked | None:
    if not node.is_ready and not fleet.clock.is_recent(node.started):
        what = "the node is not Ready"
        return problem, what, what, fleet.cures.kubectl("describe", "node", node.name)
    for link in fleet.chains.get(node.name, Chain()).broken:
        # The upgrade replaces the driver's pod, which leaves none for a moment.
        if link.stops_upgrade and (link.pod or not fleet.clock.is_recent(_cordoned_for_it(node))):
            return problem, link.brief, *describe(link, node, fleet)
    pods = (fleet.operand_pods[0] or {}).get(node.name, ())
    for pod in (each for each in pods if each.operand == "driver" and each.trouble):
        if pod.trouble and not fleet.clock.is_recent(pod.trouble.since, node.started):
            return (
                warning,
                f"driver {pod.trouble.symptom}",
                f"driver: {pod.trouble}",
                fleet.cures.look_at(pod),
            )
    return None


def _by_workloads(node: Node, pods: Sequence[Workload], fleet: Fleet) -> Blocked | None:
    state, settings = node.labels[UPGRADE_STATE], _settings(fleet)
    command = fleet.cures.kubectl("get", "pods", "-A", f"--field-selector=spec.nodeName={node.name}")
    if state == _WAITS_FOR_JOBS:
        jobs = _awaited(pods, str(dig(settings, "waitForCompletion", "podSelector") or ""))
        what = f"it waits for the jobs {_named(jobs)} to end"
        return (warning, "it waits for jobs to end", what, command) if jobs else None
    leaving = [pod for pod in pods if not pod.is_daemon and (pod.uses_gpus or state == _DRAINS)]
    budgets: Sequence[Budget] = (fleet.records(BUDGETS) or ()) if leaving else ()
    for budget in budgets:
        if held := [
            pod
            for pod in leaving
            if pod.namespace == budget.namespace and selects(budget.selector, pod.labels)
        ]:
            brief = f"the disruption budget {budget.namespace}/{budget.name} allows no eviction"
            command = fleet.cures.kubectl("describe", "pdb", "-n", budget.namespace, budget.name)
            return problem, brief, f"{brief} of {_named(held)}", command
    what = f"it waits for the pods {_named(leaving)} to leave"
    return (warning, "it waits for pods to leave", what, command) if leaving else None


def _by_nothing_seen(node: Node, fleet: Fleet) -> Blocked | None:
    """Only the operator moves a node on, and it may be down."""
    start = _cordoned_for_it(node)
    is_old = start is not None and fleet.clock.now - start > PATIENCE
    if (
        not is_old
        or fleet.chains.get(node.name, Chain()).may_offer_soon
        or fleet.clock.is_recent(node.started)
    ):
        return None
    brief = "it has taken over an hour"
    command = fleet.cures.kubectl("logs", "-n", fleet.cures.namespace, "deployment/gpu-operator")
    return warning, brief, f"{brief}, and no obstacle shows: the operator's log may name one", command


def _awaited(pods: Sequence[Workload], selector: str) -> list[Workload]:
    try:
        is_selected = parse_selector(selector)
    except SelectorError:
        selector = ""
    return [
        pod for pod in pods if (is_selected(pod.labels) if selector else pod.uses_gpus and not pod.is_daemon)
    ]


def _cordoned_for_it(node: Node) -> datetime | None:
    """A cordon from before the upgrade says nothing of how long that has taken."""
    return None if node.annotations.get(WAS_CORDONED_ANNOTATION) == "true" else node.cordoned_at


def _held_since(node: Node, fleet: Fleet) -> datetime | None:
    """The cordon is an upgrade's first step. A driver pod that is still on its way is its new one."""
    if _cordoned_for_it(node) or node.labels[UPGRADE_STATE] in (_WAITS_FOR_JOBS, _DELETES_PODS, _DRAINS):
        return _cordoned_for_it(node)
    pods = (fleet.operand_pods[0] or {}).get(node.name, ())
    new = (pod.created for pod in pods if pod.operand == "driver" and pod.trouble)
    return next(new, None)


def _blocked_queue(fleet: Fleet, summary: str) -> Iterator[Problem]:
    """With no upgrade under way, nothing will free a slot."""
    settings, policy = _settings(fleet), fleet.catalog.policy
    managed = [node for node in fleet.nodes if node.labels.get(UPGRADE_STATE)]
    queued = [
        node
        for node in managed
        if node.labels[UPGRADE_STATE] == UPGRADE_REQUIRED and node.labels.get(SKIP_LABEL) != "true"
    ]
    # A cordoned node needs no slot.
    if not queued or any(node.is_cordoned for node in queued) or settings.get("autoUpgrade") is False:
        return
    if not fleet.is_whole or policy is None:
        fleet.could_not_check(
            "whether the driver upgrade's queue can move", "that takes every node, and ClusterPolicy"
        )
        return
    failed = [node for node in managed if node.labels[UPGRADE_STATE] == UPGRADE_FAILED]
    unavailable = [node for node in managed if node.is_cordoned or not node.is_ready]
    parallel, limit = settings.get("maxParallelUpgrades", 1), settings.get("maxUnavailable", "25%")
    if isinstance(parallel, int) and 0 < parallel <= len(failed):
        blocking, setting = failed, f"maxParallelUpgrades ({parallel})"
    elif unavailable and len(unavailable) >= _scaled(limit, len(managed)):
        blocking, setting = unavailable, f"maxUnavailable ({limit} of {len(managed)} nodes)"
    else:
        return
    names = _named([f"{node.name} ({_why_unavailable(node)})" for node in blocking])
    message = f"no queued node can start its driver upgrade, as {setting} is used up by {names}{summary}"
    command = fleet.cures.gpuwarden("explain", blocking[0].name)
    yield problem(_RULE, policy.name, message, command, "ClusterPolicy")


def _why_unavailable(node: Node) -> str:
    if node.labels[UPGRADE_STATE] == UPGRADE_FAILED:
        return UPGRADE_FAILED
    return "cordoned" if node.is_cordoned else "not Ready"


def _scaled(limit: object, total: int) -> float:
    match = re.fullmatch(r"(\d{1,9})(%?)", str(limit))
    return math.inf if not match else math.ceil(total * int(match[1]) / 100) if match[2] else int(match[1])


def _settings(fleet: Fleet) -> Json:
    return mapping(fleet.catalog.policy.spec, "driver", "upgradePolicy") if fleet.catalog.policy else {}


def _named(things: Sequence[object]) -> str:
    hidden = len(things) - _MOST_NAMED
    return ", ".join(map(str, things[:_MOST_NAMED])) + (f" and {hidden:,} more" if hidden > 0 else "")
