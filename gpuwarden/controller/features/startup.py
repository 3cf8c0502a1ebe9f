"""Removes the start-up taint from a new node that is ready, or past its deadline. No I/O."""

from gpulabels.controller import STARTUP_TAINT
from gpuwarden.controller.features.quarantine import has_failed
from gpuwarden.controller.observed import ObservedNode
from gpuwarden.controller.steps import Act, ActKind, Note, Now, Step, Wait
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.quarantine import effects_of, merged, taints_patch
from gpuwarden.fleet.readiness import missing_on
from gpuwarden.objects.controller_record import Opening, record_on
from gpuwarden.objects.node import Node
from kubeio.logs import shorten

_WHAT = "remove the start-up taint"


def startup_step(seen: ObservedNode, fleet: Fleet, expects_agent: bool, now: Now) -> Step | None:
    node, settings = seen.node, fleet.config.controller
    if not effects_of(node, STARTUP_TAINT):
        return None
    missing = shorten(_missing(node, fleet, expects_agent), 600)
    record = record_on(node).patch(opened=Opening(now.wall, missing))
    patch = merged(record, taints_patch(node, [STARTUP_TAINT]))
    if not missing:
        why = "its driver, its configs, its resources and its GPUs pass every test that applies to it"
        return Act(ActKind.OPEN, node, patch, _WHAT, why)
    deadline = settings.startup.deadline_seconds
    # A failure that is about to close the node must not open it for a moment first.
    is_closing = seen.status == "False" and not has_failed(seen, settings.quarantine, now)
    if node.created is None or (now.wall - node.created).total_seconds() < deadline or is_closing:
        return Note(Wait.STARTUP, node)
    late = f"the node is past its deadline of {deadline:g} s, and {missing}"
    if settings.startup.on_deadline == "hold":
        return Note(Wait.STARTUP_OVERDUE, node, f"The start-up taint stays: {late}")
    return Act(ActKind.OPEN_LATE, node, patch, _WHAT, late)


def _missing(node: Node, fleet: Fleet, expects_agent: bool) -> str:
    try:
        return "; ".join(missing_on(node, fleet, expects_agent))
    except Exception as error:
        # These tests read people's ConfigMaps. An odd one must not take down the part that closes nodes.
        return f"its configs could not be judged: {error!r}"
