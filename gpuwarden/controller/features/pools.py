"""Rolls drift out of the declared pools. `gpuwarden/rollout/` decides, and these are its acts."""

from collections.abc import Iterator

from gpuconfig.settings.controller import Mode
from gpulabels.rollout import hold_in
from gpuwarden.controller.feature import Feature, Situation
from gpuwarden.controller.steps import Act, ActKind, Note, Step, Target, Wait
from gpuwarden.rollout.moves import Move, MoveKind, jobs_among

_ACT_OF = {
    MoveKind.RESTORE: ActKind("rollout-restore", "RolloutClosureRestored", "", 1, is_warning=True),
    MoveKind.FAIL: ActKind("rollout-fail", "RolloutFailed", "", 8, is_warning=True),
    MoveKind.REOPEN: ActKind("rollout-reopen", "RolloutDone", "", 8),
    MoveKind.GIVE_WAY: ActKind("rollout-give-way", "RolloutPutOff", "", 8),
    MoveKind.LIFT: ActKind("rollout-lift", "PauseLifted", "", 8),
    MoveKind.RESTART: ActKind("rollout-restart", "RolloutRestartedPod", "", 8),
    MoveKind.CHANGE: ActKind("rollout-change", "RolloutChangedLabels", "", 8),
    MoveKind.CLOSE: ActKind("rollout-close", "RolloutClosedNode", "", 8),
    MoveKind.DROP: ActKind("rollout-drop", "RolloutEnded", "", 9),
    MoveKind.QUEUE: ActKind("rollout-queue", "RolloutQueued", "WouldRollOut", 9),
    MoveKind.BEAT: ActKind("rollout-beat", "", "", 9),
}
WAITING, STOPPED, REFUSED, LEFT_OUT = _WAITS = (
    Wait("rollout"),
    Wait("rollout-stopped", "RolloutStopped"),
    Wait("rollout-refused", "RolloutRefused"),
    Wait("left-out-of-pool", "NodeLeftOutOfPool"),
)


def _steps(situation: Situation) -> Iterator[Step]:
    """The decisions are a moment old, and stand only for the version of each node that they were made for."""
    keeping, nodes = situation.keeping, situation.nodes
    is_enforced = situation.fleet.cluster.config.mode_of("pools") is Mode.ENFORCE
    moves = [move for turn in keeping.turns for move in turn.moves if move.node.name in nodes]
    deleted = {each.act.target.path for each in situation.sent if each.act.is_delete and each.is_answered}
    notes = [
        (LEFT_OUT, name, f"No pool is rolled out on it, as {why}.")
        for name, why in keeping.left_alone.items()
    ]
    notes += [(REFUSED, name, why) for name, why in keeping.refusals.items()]
    if is_enforced:
        acts = (_act(move) for move in moves if move.node.version == nodes[move.node.name].version)
        yield from (act for act in acts if act.target.path not in deleted)
        for turn in keeping.turns:
            notes += [(WAITING, name, "") for name in turn.waits.keys() - turn.failures.keys()]
            notes += [(STOPPED, name, _stopped(cause)) for name, cause in turn.failures.items()]
    else:
        yield from (_act(move) for move in moves if move.kind is MoveKind.QUEUE)
    yield from (Note(wait, nodes[name], message) for wait, name, message in notes if name in nodes)


def _stopped(cause: str) -> str:
    return f"Its pool has stopped, as {cause}. Change the pool's labels, or run `gpuwarden rollout resume`."


def _act(move: Move) -> Act:
    return Act(
        _ACT_OF[move.kind],
        move.node,
        move.patch,
        move.what,
        move.why,
        elsewhere=Target(move.path, "") if move.pod else None,
        field_manager=move.field_manager,
        is_apply=move.is_apply,
        is_delete=move.pod is not None,
        holds_among=(lambda occupants: not jobs_among(occupants)) if move.needs_empty else None,
    )


FEATURE = Feature(
    "pools",
    list(_ACT_OF.values()),
    _WAITS,
    lambda node: bool(hold_in(node.annotations)),
    lambda _seen, _situation: (),
    fleet_steps=_steps,
)
