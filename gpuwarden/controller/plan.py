"""Every decision of one moment, as a pure function of the fleet's model and the time."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from gpuconfig.settings.controller import Mode
from gpulabels.controller import HANDS_OFF_ANNOTATION, QUARANTINE_TAINT, RECORD_ANNOTATION
from gpuwarden.controller.features.pauses import MOST_A_MINUTE, pause_steps
from gpuwarden.controller.features.quarantine import awaited_release, most_closed, quarantine_step
from gpuwarden.controller.features.startup import startup_step
from gpuwarden.controller.observed import ObservedNode
from gpuwarden.controller.steps import Act, ActKind, Feature, Note, Now, Step, Wait
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.fleet.quarantine import is_closed
from gpuwarden.fleet.tolerations import why_not_hard
from gpuwarden.objects.controller_record import why_unreadable

_FRAGILE_FOR = 1800
_URGENCY = {action: rank for rank, action in enumerate(ActKind)}


@dataclass(frozen=True)
class Situation:
    fleet: Fleet
    """It needs only the nodes that have a sighting."""
    sightings: Sequence[ObservedNode]
    """Of every node that is failed, closed, paused or held at start-up."""
    gpu_nodes: int
    recent_lifts: int = 0
    """In the last minute, by any leader."""
    perhaps_closed: Collection[str] = ()
    """Nodes whose closing write got no answer, and may yet land."""
    with_agent: Collection[str] = ()
    """The new nodes on which an agent is meant to run."""


@dataclass(frozen=True)
class Plan:
    writes: Sequence[Act]
    """The most urgent first, and at most one for a node."""
    reports: Sequence[Act]
    """What `enforce` would write."""
    notes: Sequence[Note]


def plan_for(situation: Situation, now: Now) -> Plan:
    config = situation.fleet.config
    # The longest failed gets the first place under the cap.
    sightings = sorted(situation.sightings, key=lambda seen: (seen.health.since, seen.node.name))
    why_soft = why_not_hard(situation.fleet, QUARANTINE_TAINT)
    steps = [step for seen in sightings for step in _allowed_steps(seen, situation, why_soft, now)]
    steps = list(_under_cap(steps, situation))
    writes: dict[str, Act] = {}
    reports, lifts = [], situation.recent_lifts
    acts = (step for step in steps if isinstance(step, Act))
    for act in sorted(acts, key=lambda act: _URGENCY[act.action]):
        if act.action.feature.mode(config) is not Mode.ENFORCE:
            reports.append(act)
        elif act.node.name not in writes and (act.action is not ActKind.LIFT or lifts < MOST_A_MINUTE):
            writes[act.node.name] = act
            lifts += act.action is ActKind.LIFT
    return Plan(list(writes.values()), reports, [step for step in steps if isinstance(step, Note)])


def _allowed_steps(seen: ObservedNode, situation: Situation, why_soft: str, now: Now) -> Iterator[Step]:
    node = seen.node
    if HANDS_OFF_ANNOTATION in node.annotations:
        yield Note(Wait.HANDS_OFF, node)
        return
    if problem := why_unreadable(node):
        cure = situation.fleet.cures.kubectl("annotate", "node", node.name, f"{RECORD_ANNOTATION}-")
        yield Note(Wait.UNREADABLE, node, f"The node is left alone, as {problem}. To start anew, run: {cure}")
        return
    change = seen.fragile_change
    is_fragile = change.fact is not None and change.age(now) < _FRAGILE_FOR
    for step in filter(None, _steps(seen, situation, why_soft, now)):
        if is_fragile and isinstance(step, Act) and step.action is not ActKind.LIFT:
            why = "a write could break its vGPU or CC change; that wait ends after 30 minutes"
            yield Note(Wait.FRAGILE_CHANGE, node, f"The controller waits to {step.what}, as {why}.")
        else:
            yield step


def _steps(seen: ObservedNode, situation: Situation, why_soft: str, now: Now) -> Iterator[Step | None]:
    fleet, config = situation.fleet, situation.fleet.config
    if Feature.QUARANTINE.mode(config) is not Mode.OFF:
        yield quarantine_step(seen, config.controller.quarantine, why_soft, now)
        yield awaited_release(seen)
    if Feature.PAUSES.mode(config) is not Mode.OFF:
        yield from pause_steps(seen, fleet, now)
    if Feature.STARTUP.mode(config) is not Mode.OFF:
        yield startup_step(seen, fleet, seen.node.name in situation.with_agent, now)


def _under_cap(steps: Sequence[Step], situation: Situation) -> Iterator[Step]:
    limit = most_closed(situation.fleet.config.controller.quarantine, situation.gpu_nodes)
    closed = {seen.node.name for seen in situation.sightings if is_closed(seen.node)}
    closed.update(situation.perhaps_closed)
    for step in steps:
        if not isinstance(step, Act) or step.action is not ActKind.CLOSE:
            yield step
        elif len(closed - {step.node.name} if step.node.name in closed else closed) < limit:
            closed.add(step.node.name)
            yield step
        else:
            message = (
                f"The node has failed and stays open, as maxNodes allows only {limit} to be closed. Many "
                f"failures at once often have one cause, such as a bad driver. Here {step.why}"
            )
            yield Note(Wait.CAP, step.node, message)
