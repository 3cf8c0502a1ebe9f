"""Rollouts that have stopped, or that nobody drives."""

from gpuconfig.rules import AuditRule
from gpulabels.rollout import hold_in
from gpuwarden.audit.finding import Findings, finding, warning
from gpuwarden.fleet.clock import in_utc
from gpuwarden.fleet.fleet import Fleet, NodeView
from gpuwarden.objects.rollout_record import RolloutRecord, RolloutStage, rollout_on, why_rollout_unreadable
from gpuwarden.rollout.progress import rollouts_among
from gpuwarden.rollout.stages import has_rollouts_marks
from kubeio.objects import Json

_HOSTNAME = "kubernetes.io/hostname"


def rollouts(fleet: Fleet) -> Findings:
    for view in fleet.views:
        if has_rollouts_marks(view.node) and rollout_on(view.node) is None:
            why = why_rollout_unreadable(view.node) or "it is closed for a rollout of which it has no record"
            yield finding(AuditRule.ROLLOUT_UNATTENDED, view.name, why, _command("abort", view))
    for rollout in rollouts_among(fleet.views):
        what = "the undo" if rollout.goal == "undo" else f"the rollout of {rollout.goal}"
        held = [each for each in rollout.members if hold_in(each[0].node.annotations)]
        for view, record in rollout.members:
            if record.stage is RolloutStage.FAILED:
                stays = ", and the node stays closed" * bool(hold_in(view.node.annotations))
                message = f"{what} over {rollout.pool} has stopped here{stays}: {record.cause}"
                yield finding(
                    AuditRule.ROLLOUT_STOPPED,
                    view.name,
                    message,
                    _command("resume", view),
                    facts=_facts(record),
                )
        # A driver leaves its sign of life on each node that it holds, or else on just one of the queue.
        if rollout.is_undriven(fleet.cluster.clock.now) and (held or fleet.is_whole):
            since = f"nobody has driven {what} over {rollout.pool} since {in_utc(rollout.last_written)}"
            for view, record in held or [each for each in rollout.members if each[1].is_open]:
                make, state = (finding, "closed") if held else (warning, "queued")
                verb = "abort" if record.by_controller else "resume"
                yield make(
                    AuditRule.ROLLOUT_UNATTENDED,
                    view.name,
                    f"it stays {state}, as {since}",
                    _command(verb, view),
                    facts=_facts(record),
                )


def _facts(record: RolloutRecord) -> Json:
    return {"pool": record.pool, "stage": record.stage, "labels": record.target, "undo": record.is_undo}


def _command(verb: str, view: NodeView) -> str:
    record, host = rollout_on(view.node), view.node.all_labels.get(_HOSTNAME, view.name)
    selector = record.pool if record else f"{_HOSTNAME}={host}"
    return view.cures.gpuwarden("rollout", verb, "-l", selector)
