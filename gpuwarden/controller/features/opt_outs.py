"""Tells of a deploy label's `false` that one of NVIDIA's programs has changed. It writes nothing. No I/O.

Only the write itself shows that: a person who removes a `false` also ends up with the operator's `true`.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from gpulabels.keys import is_deploy_key
from gpulabels.managers import MANAGERS, OPERATORS_FIELD_MANAGER, Pause
from gpulabels.operands import ALL_OPERANDS
from gpuwarden.controller.feature import Feature, Gauge, Situation
from gpuwarden.controller.observed import ObservedNode
from gpuwarden.controller.steps import Note, Now, Wait
from gpuwarden.objects.node import Node
from kubeio.logs import shown

LOST = Wait("opt-out-lost", "OptOutLost")

_NAME = "opt-outs"
# Whoever is content with the new value has nothing to write.
_TOLD_FOR_SECONDS = 24 * 3600
_MOST_SERIES = 100
_SWEEP = "sweep"
_TITLES = {
    OPERATORS_FIELD_MANAGER: "the GPU Operator",
    _SWEEP: "a write that cleared the operator's labels",
    **{each.field_manager: f"the {each.title}" for each in MANAGERS.values()},
}


class _Loss(NamedTuple):
    what: str
    at: float


_Losses = Mapping[str, _Loss]


def _remembers(kept: _Losses | None, old: Node | None, node: Node, now: Now) -> _Losses:
    losses = {
        key: loss
        for key, loss in (kept or {}).items()
        if now.steady - loss.at < _TOLD_FOR_SECONDS and not _is_settled(key, node)
    }
    for key, value in old.labels.items() if old and old.uid == node.uid else ():
        is_gone = value == "false" and node.labels.get(key) != value and is_deploy_key(key)
        if old and is_gone and (writer := _writer_of(key, old, node)):
            change = f"made it {shown(node.labels[key])}" if key in node.labels else "removed it"
            losses[key] = _Loss(f'{key} was "false", and {_TITLES[writer]} has {change}', now.steady)
    return losses


def _is_settled(key: str, node: Node) -> bool:
    """It is restored, or somebody has chosen another value."""
    return node.labels.get(key) == "false" or (key in node.labels and key not in node.written_by)


def _writer_of(key: str, old: Node, node: Node) -> str | None:
    changed = [each for each, value in node.labels.items() if old.labels.get(each) != value]
    if key in node.labels:
        writer = node.written_by.get(key)
        # Every script on the Python client has the CC manager's name.
        has_moved_its_pause = any(
            (Pause.CC in old.labels.get(each, "")) != (Pause.CC in node.labels[each]) for each in changed
        )
        return writer if writer != MANAGERS[Pause.CC].field_manager or has_moved_its_pause else None
    # A removal leaves no name, but the operator removes labels only along with other changes of its own.
    its_own = [each for each, by in old.written_by.items() if by == OPERATORS_FIELD_MANAGER]
    swept = [each not in node.labels for each in its_own if is_deploy_key(each) and each != key]
    if OPERATORS_FIELD_MANAGER in map(node.written_by.get, changed):
        return OPERATORS_FIELD_MANAGER
    are_all_off = old.labels.get(ALL_OPERANDS) == node.labels.get(ALL_OPERANDS) == "false"
    return _SWEEP if are_all_off and swept and all(swept) else None


def _steps(seen: ObservedNode, situation: Situation) -> Iterator[Note]:
    node = seen.node
    for key, loss in situation.memories[_NAME].get(node.name, {}).items():
        command = situation.fleet.cluster.cures.relabel(node.name, {key: "false"})
        message = f"An opt-out is lost: {loss.what}. To switch the operand off again, run: {command}"
        yield Note(LOST, node, message, f"{key} {loss.at}")


def _gauges(situation: Situation) -> Iterator[Gauge]:
    lost = ((name, key) for name, losses in sorted(situation.memories[_NAME].items()) for key in losses)
    counts = dict.fromkeys(islice(lost, _MOST_SERIES), 1)
    meaning = f"1 for a deploy label's false that one of NVIDIA's programs has changed, up to {_MOST_SERIES}"
    yield Gauge("controller_lost_opt_outs", meaning, counts, {"gpu_node": (), "label": ()})


FEATURE = Feature(_NAME, (), [LOST], lambda _node: False, _steps, gauges=_gauges, remembers=_remembers)
