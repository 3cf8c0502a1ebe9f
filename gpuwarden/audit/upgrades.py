"""Driver upgrades that cannot go on: who holds each slot, and what blocks it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from gpuconfig.cluster_policy import ClusterPolicy
from gpuconfig.rules import AuditRule
from gpulabels.keys import UPGRADE_STATE
from gpulabels.upgrade import (
    DRAINS,
    SKIP_LABEL,
    STATES_OF_EMPTYING,
    UPGRADE_FAILED,
    UPGRADE_REQUIRED,
    UPGRADE_STATES,
    WAITS_FOR_JOBS,
)
from gpuwarden.audit.finding import AuditFinding, Findings, finding, warning
from gpuwarden.audit.operands import describe, with_diagnosis
from gpuwarden.fleet.causes import of_link
from gpuwarden.fleet.clock import PATIENCE, in_utc
from gpuwarden.fleet.fleet import Fleet, NodeView, NotChecked
from gpuwarden.fleet.operand_chain import Link
from gpuwarden.objects.node import Node
from gpuwarden.objects.pod import Workload
from gpuwarden.objects.selectors import SelectorError, parse_selector, selects
from kubeio.logs import named
from kubeio.objects import Json, dig, mapping

_RULE = AuditRule.UPGRADE_STALLED

Blocked = tuple[Callable[..., AuditFinding], str, str, str]
"""What makes a finding of the right severity, the obstacle in brief and in full, and a command to see it."""


def upgrade_counts(nodes: Sequence[Node]) -> dict[str, int]:
    """The number of nodes in each state, in the order of an upgrade."""
    counts = Counter(node.labels.get(UPGRADE_STATE) for node in nodes)
    return {state: counts[state] for state in UPGRADE_STATES if counts[state]}


def upgrades(fleet: Fleet) -> Findings:
    holders = [view for view in fleet.views if view.node.is_upgrading]
    counts = ", ".join(f"{count} {state}" for state, count in upgrade_counts(fleet.nodes).items())
    summary = f". The fleet has {counts}" if fleet.is_whole else ""
    for view in holders:
        if view.is_slow_to_empty and view.name not in fleet.cluster.workloads:
            yield NotChecked("whether jobs hold up the driver upgrade", "the pods on its nodes are not known")
        if blocked := _by_operand(view) or _by_workloads(view) or _by_nothing_seen(view):
            make, brief, what, command = blocked
            since = f" since {in_utc(start)}" if (start := _held_since(view)) else ""
            message = (
                f"it has held an upgrade slot{since}, and is in {view.labels[UPGRADE_STATE]}: {what}{summary}"
            )
            cause = f"its driver upgrade is {'stalled' if make is finding else 'held up'}: {brief}"
            facts = {"upgradeState": view.labels[UPGRADE_STATE]}
            found = replace(make(_RULE, view.name, message, command, facts=facts), cause=cause)
            yield with_diagnosis(found, link, view) if (link := _blocking_link(view)) else found
    if not holders:
        yield from _blocked_queue(fleet, summary)


def _blocking_link(view: NodeView) -> Link | None:
    # The upgrade replaces the driver's pod, which leaves none for a moment.
    is_young = view.cluster.clock.is_recent(view.node.cordoned_for_upgrade_at)
    return next(
        (link for link in view.chain.broken if link.stops_upgrade and (link.pod or not is_young)), None
    )


def _by_operand(view: NodeView) -> Blocked | None:
    if not view.node.is_ready and not view.is_new:
        what = "the node is not Ready"
        return finding, what, what, view.cures.kubectl("describe", "node", view.name)
    if link := _blocking_link(view):
        return finding, of_link(link, view).cause, *describe(link, view)
    pods = view.pods
    for pod in (each for each in pods if each.operand == "driver" and each.trouble):
        if pod.trouble and not view.cluster.clock.is_recent(pod.trouble.since, view.node.started):
            return (
                warning,
                f"driver {pod.trouble.symptom}",
                f"driver: {pod.trouble}",
                view.cures.look_at(pod),
            )
    return None


def _by_workloads(view: NodeView) -> Blocked | None:
    pods = view.cluster.workloads.get(view.name, ()) if view.is_slow_to_empty else ()
    state, settings = view.labels[UPGRADE_STATE], _settings(view.policy)
    command = view.cures.pods_on(view.name)
    if state == WAITS_FOR_JOBS:
        jobs = _awaited(pods, str(dig(settings, "waitForCompletion", "podSelector") or ""))
        what = f"it waits for the jobs {named(jobs)} to end"
        return (warning, "it waits for jobs to end", what, command) if jobs else None
    leaving = [pod for pod in pods if not pod.is_daemon and (pod.allocator or state == DRAINS)]
    if budget := next((each for pod in leaving for each in view.cluster.budgets.of(pod)), None):
        held = [
            pod
            for pod in leaving
            if pod.namespace == budget.namespace and selects(budget.selector, pod.labels)
        ]
        brief = f"the disruption budget {budget.namespace}/{budget.name} allows no eviction"
        command = view.cures.kubectl("describe", "pdb", "-n", budget.namespace, budget.name)
        return finding, brief, f"{brief} of {named(held)}", command
    what = f"it waits for the pods {named(leaving)} to leave"
    return (warning, "it waits for pods to leave", what, command) if leaving else None


def _by_nothing_seen(view: NodeView) -> Blocked | None:
    """Only the operator moves a node on, and it may be down."""
    start = view.node.cordoned_for_upgrade_at
    is_old = start is not None and view.cluster.clock.now - start > PATIENCE
    if not is_old or view.chain.may_offer_soon or view.is_new:
        return None
    brief = "it has taken over an hour"
    command = view.cures.kubectl("logs", "-n", view.cures.namespace, "deployment/gpu-operator")
    return warning, brief, f"{brief}, and no obstacle shows: the operator's log may name one", command


def _awaited(pods: Sequence[Workload], selector: str) -> list[Workload]:
    try:
        is_selected = parse_selector(selector)
    except SelectorError:
        selector = ""
    return [
        pod for pod in pods if (is_selected(pod.labels) if selector else pod.allocator and not pod.is_daemon)
    ]


def _held_since(view: NodeView) -> datetime | None:
    """The cordon is an upgrade's first step. A driver pod that is still on its way is its new one."""
    if view.node.cordoned_for_upgrade_at or view.labels[UPGRADE_STATE] in STATES_OF_EMPTYING:
        return view.node.cordoned_for_upgrade_at
    pods = view.pods
    new = (pod.created for pod in pods if pod.operand == "driver" and pod.trouble)
    return next(new, None)


def _blocked_queue(fleet: Fleet, summary: str) -> Findings:
    """With no upgrade under way, nothing will free a slot."""
    settings, policy = _settings(fleet.cluster.policy), fleet.cluster.policy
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
        yield NotChecked(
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
    names = named([f"{node.name} ({_why_unavailable(node)})" for node in blocking])
    message = f"no queued node can start its driver upgrade, as {setting} is used up by {names}{summary}"
    command = fleet.cluster.cures.gpuwarden("explain", blocking[0].name)
    yield finding(_RULE, policy.name, message, command, "ClusterPolicy")


def _why_unavailable(node: Node) -> str:
    if node.labels[UPGRADE_STATE] == UPGRADE_FAILED:
        return UPGRADE_FAILED
    return "cordoned" if node.is_cordoned else "not Ready"


def _scaled(limit: object, total: int) -> float:
    match = re.fullmatch(r"(\d{1,9})(%?)", str(limit))
    return math.inf if not match else math.ceil(total * int(match[1]) / 100) if match[2] else int(match[1])


def _settings(policy: ClusterPolicy | None) -> Json:
    return mapping(policy.spec, "driver", "upgradePolicy") if policy else {}
