"""`gpuwarden rollout`"""

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import click

from gpulabels.keys import UPGRADE_STATE
from gpulabels.rollout import hold_in
from gpulabels.upgrade import UPGRADE_DONE
from gpuwarden.actions import rollout as rolling
from gpuwarden.actions.rollout import RolloutDriver, wall_clock
from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, name_context, nothing_matches
from gpuwarden.commands.output import output_option
from gpuwarden.commands.progress import with_bar
from gpuwarden.commands.rollout_options import (
    ChosenNodes,
    asking_options,
    nodes_options,
    proof_options,
    target_of,
    terms_options,
)
from gpuwarden.commands.rollout_progress import commentary
from gpuwarden.commands.watching import show, watch_option
from gpuwarden.fleet.closing import ROLLOUT, method_for
from gpuwarden.fleet.fleet import NodeView
from gpuwarden.objects.rollout_record import RolloutStage, Values, as_arguments, rollout_on
from gpuwarden.rollout.moves import RolloutTerms, jobs_among
from gpuwarden.rollout.offers import jobs_and_demands
from gpuwarden.rollout.pools import NODE_POOL_LABEL, contradicted_by, node_pool_of
from gpuwarden.rollout.proposal import (
    Proposal,
    is_for,
    proposal_to_resume,
    proposal_to_start,
    proposal_to_undo,
)
from gpuwarden.rollout.review import differing
from gpuwarden.rollout.stages import has_rollouts_marks
from gpuwarden.rollout.turn import Turn, is_out_of_service
from gpuwarden.sources.pool_reader import PoolReader, glance_at
from gpuwarden.views.rollout import closed_nodes, print_proposal, print_rollouts, rollout_status_of
from gpuwarden.views.terminal import counted, stdout_console
from gpuwarden.views.upgrade import upgrade_progress
from kubeio.commands import CommandError, echo
from kubeio.logs import named
from kubeio.objects import Json

_STOPPED = 1
_INTERRUPTED = 130
_BETWEEN_LOOKS = 2.0


@click.group()
def rollout() -> None:
    """Change the MIG layout or the sharing config of a pool, node by node, and end no job."""


@rollout.command()
@click.argument("labels", nargs=-1, required=True, metavar="LABEL=VALUE...", callback=target_of)
@terms_options
@asking_options
@nodes_options
def start(chosen: ChosenNodes, terms: RolloutTerms, labels: Values, yes: bool, dry_run: bool) -> None:
    """Set nvidia.com/mig.config, nvidia.com/device-plugin.config or both on the nodes that -l selects.

    Each node is closed, waited for, changed, proven and reopened. Run it again to go on after a kill.
    Exits 1 if it is refused or stops at a failure, and 2 if it could not look or write.
    """
    reader, views = _pool(chosen)
    proposal = proposal_to_start(views, chosen.selector, labels, wall_clock())
    if not (proposal.targets or proposal.left_alone or proposal.is_refused):
        echo(f"Nothing to do: the {counted(len(views), 'node')} of {chosen.selector} have these labels.")
        return
    _roll(chosen, reader, proposal, replace(terms, owns=partial(is_for, target=labels)), yes, dry_run)


@rollout.command()
@terms_options
@asking_options
@nodes_options
def undo(chosen: ChosenNodes, terms: RolloutTerms, yes: bool, dry_run: bool) -> None:
    """Give each node the values that it had before the last rollout, in the same way. Exits as `start`."""
    reader, views = _pool(chosen)
    proposal = proposal_to_undo(views, chosen.selector, wall_clock())
    if not (proposal.targets or proposal.left_alone or proposal.to_drop):
        echo(f"Nothing to undo: no node of {chosen.selector} has a rollout on record.")
        return
    _roll(chosen, reader, proposal, replace(terms, owns=lambda record: record.is_undo), yes, dry_run)


@rollout.command()
@terms_options
@asking_options
@nodes_options
def resume(chosen: ChosenNodes, terms: RolloutTerms, yes: bool, dry_run: bool) -> None:
    """Try a failed node again, and go on with the rest. Exits as `start`."""
    reader, views = _pool(chosen, may_be_enforced=True)
    proposal = proposal_to_resume(views, wall_clock())
    if not (proposal.targets or proposal.left_alone):
        echo(f"Nothing to resume: no node of {chosen.selector} is in a rollout.")
        return
    _roll(chosen, reader, proposal, terms, yes, dry_run)


@rollout.command()
@click.option("--force", is_flag=True, help="Also reopen a node whose change may be under way.")
@proof_options
@asking_options
@nodes_options
def abort(chosen: ChosenNodes, force: bool, deadline: float, settle: float, yes: bool, dry_run: bool) -> None:
    """End the rollout: reopen its nodes with the labels that they have now, and remove its records.

    A change that is under way is waited for. Exits 1 if a node has to stay closed.
    """
    reader, views = _pool(chosen)
    if not (marked := [view for view in views if has_rollouts_marks(view.node)]):
        echo(f"Nothing to abort: no node of {chosen.selector} has a rollout on record.")
        return
    echo(f"End the rollout on {counted(len(marked), 'node')}. The labels stay, and cannot then be undone.")
    if unproven := [view.name for view in marked if (record := rollout_on(view.node)) and record.is_unproven]:
        echo(f"Reopen {named(unproven)}, although the last change there is not proven.")
    if not _is_agreed(yes, dry_run):
        return
    left = rolling.drop_all(chosen.client, with_bar([view.name for view in marked], "Ending"), force)
    if left and not force:
        terms = RolloutTerms(lambda record: record.stage is RolloutStage.CHANGING, is_ending=True)
        _drive(chosen, reader, replace(terms, deadline=deadline, settle=settle))
        left = rolling.drop_all(chosen.client, left, force)
    if left:
        raise CommandError(
            "; ".join(f"{name} stays as it is, since {why}" for name, why in left.items()), _STOPPED
        )
    echo(f"Ended the rollout on {counted(len(marked), 'node')}.")


@rollout.command()
@watch_option
@output_option
@nodes_options
def status(chosen: ChosenNodes, watch: bool, output: str) -> None:
    """Show each rollout, and the operator's driver upgrade. Changes nothing.

    Exits 2 if it could not look, and otherwise 0.
    """
    show(partial(_status, chosen, chosen.pool_reader()), print_rollouts, output, watch, _BETWEEN_LOOKS)


def _status(chosen: ChosenNodes, reader: PoolReader) -> Json:
    if not (views := reader.views()) and chosen.selector:
        raise nothing_matches(chosen.selector)
    jobs = {name: jobs_among(glance_at(chosen.client, name)) for name in closed_nodes(views)}
    is_upgrading = any(view.labels.get(UPGRADE_STATE) not in (None, "", UPGRADE_DONE) for view in views)
    upgrade = upgrade_progress(chosen.fleet_reader().fleet(chosen.selector)) if is_upgrading else None
    return rollout_status_of(views, wall_clock(), jobs, upgrade)


def _pool(chosen: ChosenNodes, may_be_enforced: bool = False) -> tuple[PoolReader, list[NodeView]]:
    if not chosen.selector:
        raise click.UsageError("say which nodes with -l SELECTOR")
    name_context(chosen.client)
    if not (views := (reader := chosen.pool_reader()).views()):
        raise nothing_matches(chosen.selector)
    if (pool := chosen.enforced_pool(views)) and not may_be_enforced:
        cure = "change its labels in the release's values, or set controller.pools.mode to report"
        raise CommandError(f"the controller enforces the pool {pool}: {cure}", _STOPPED)
    return reader, views


def _is_agreed(yes: bool, dry_run: bool) -> bool:
    if dry_run:
        echo("Dry run: nothing was written.")
    return not dry_run and (yes or click.confirm("Go ahead?", abort=True))


def _roll(
    chosen: ChosenNodes, reader: PoolReader, proposal: Proposal, terms: RolloutTerms, yes: bool, dry_run: bool
) -> None:
    chosen.require_steady_selector({key for target in proposal.targets.values() for key in target})
    cluster, terms = proposal.views[0].cluster, replace(terms, why_no_taint=chosen.why_no_taint)
    if why := cluster.why_no_pods or cluster.catalog.doubt:
        raise CommandError(f"no change could be proven, as {why}", COULD_NOT_LOOK)
    print_proposal(
        stdout_console(),
        proposal,
        *jobs_and_demands(reader.all_pods()),
        [*_notes(proposal, terms), *_rival_templates(chosen, proposal)],
    )
    if proposal.is_refused:
        raise CommandError("the plan is refused, and nothing was written", _STOPPED)
    if not _is_agreed(yes, dry_run):
        return
    proposal.left_alone |= rolling.drop_as_planned(chosen.client, proposal)
    for view in with_bar(proposal.in_order_of_queueing(), "Queueing"):
        rolling.queue(chosen.client, view.node, proposal.to_queue[view.name])
    if pool := chosen.enforced_pool(proposal.views):
        echo(f"The controller goes on with the pool {pool}. `gpuwarden rollout status --watch` follows it.")
        return
    views, turn = _drive(chosen, reader, terms)
    _conclude(chosen, proposal, views, turn)


def _notes(proposal: Proposal, terms: RolloutTerms) -> Iterator[str]:
    taken = [view for view in proposal.views if view.name in proposal.targets]
    if out := sorted(view.name for view in proposal.views if is_out_of_service(view)):
        yield f"Out of service already, which counts against the budget: {named(out)}"
    if taken:
        yield f"At most {terms.budget(len(proposal.views)):,} will be out of service at a time."
    reasons = (terms.why_no_taint or method_for(view.cluster, view.node, ROLLOUT)[1] for view in taken)
    if why := next(filter(None, reasons), ""):
        busy = (
            "A driver upgrade evicts the jobs of a cordoned node first"
            if terms.cordons_busy
            else "A busy node stays open until it is idle, unless you pass --cordon-busy"
        )
        yield f"Nodes are closed with a cordon. {busy}. A taint would not be safe, as {why}."


def _rival_templates(chosen: ChosenNodes, proposal: Proposal) -> list[str]:
    nodes = [view.node for view in proposal.views if view.name in proposal.targets]
    templates = (
        chosen.fleet_reader().templates() if any(NODE_POOL_LABEL in each.all_labels for each in nodes) else []
    )
    notes = (
        f"The NodePool {template} still gives its new nodes {as_arguments(rival)}."
        for node in nodes
        if (rival := contradicted_by(template := node_pool_of(node, templates), proposal.targets[node.name]))
    )
    return list(dict.fromkeys(notes))


def _drive(chosen: ChosenNodes, reader: PoolReader, terms: RolloutTerms) -> tuple[Sequence[NodeView], Turn]:
    with commentary(stdout_console()) as onlooker:
        driver = RolloutDriver(chosen.client, reader, terms, onlooker)
        with _on_first_signal(driver.interrupt):
            views, turn = driver.run()
    if driver.is_interrupted and not turn.failures:
        closed = _closed_among(views)
        raise CommandError(f"interrupted{closed}; run the same command to go on, or `abort`", _INTERRUPTED)
    return views, turn


@contextmanager
def _on_first_signal(handler: Callable[[], None]) -> Iterator[None]:
    """A second one ends the process at once, which is as safe as any kill."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}

    def restore() -> None:
        for number, old in before.items():
            signal.signal(number, old)

    def on_signal(*_: object) -> None:
        restore()
        handler()

    # Under nohup a closed terminal must not end it.
    for number in (each for each, old in before.items() if old is not signal.SIG_IGN):
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()


def _closed_among(views: Sequence[NodeView]) -> str:
    held = sorted(view.name for view in views if hold_in(view.node.annotations))
    return f", and {named(held)} {'stays' if len(held) == 1 else 'stay'} closed" if held else ""


def _conclude(chosen: ChosenNodes, proposal: Proposal, views: Sequence[NodeView], turn: Turn) -> None:
    cures = proposal.views[0].cures
    if turn.failures:
        again, back = (cures.gpuwarden("rollout", verb, "-l", chosen.selector) for verb in ("resume", "undo"))
        for line in (f"To try again: {again}", f"To go back:   {back}"):
            echo(line)
        causes = named([f"{name} ({cause})" for name, cause in turn.failures.items()])
        raise CommandError(f"the rollout has stopped at {causes}{_closed_among(views)}", _STOPPED)
    gone = sorted(proposal.targets.keys() - {view.name for view in views})
    strays = rolling.held_outside(chosen.client, gone)
    unfinished = {**proposal.left_alone, **_unfinished(proposal.targets, views, turn)}
    unfinished |= dict.fromkeys(
        strays, "it has left the pool, and stays closed: select it, and `resume` or `abort`"
    )
    done = [view for view in views if view.name in proposal.targets and view.name not in unfinished]
    echo(f"Done on {counted(len(done), 'node')}.")
    if joined := sorted({view.name for view in views} - {view.name for view in proposal.views}):
        echo(f"These joined the pool meanwhile, and were not looked at: {named(joined)}")
    if unfinished:
        raise CommandError(
            f"not done on {named([f'{name} ({why})' for name, why in unfinished.items()])}", _STOPPED
        )


def _unfinished(targets: Mapping[str, Values], views: Sequence[NodeView], turn: Turn) -> dict[str, str]:
    return {
        view.name: turn.waits.get(view.name, "someone has aborted or replaced its rollout")
        for view in views
        if view.name in targets
        and (differing(view.node, targets[view.name]) or hold_in(view.node.annotations))
    }
