"""`gpuwarden unpause`"""

from collections.abc import Callable
from dataclasses import dataclass

import click

from gpuwarden.commands.fleet_options import namespace_option, read_node, survey_of, target_options
from gpuwarden.commands.options import config_option
from gpuwarden.fleet.nodes import Node
from gpuwarden.fleet.pauses import Hold, holds_on, lifted
from gpuwarden.fleet.source import NODES, ClusterSource
from gpuwarden.fleet.survey import Survey
from gpuwarden.fleet.target import Target
from kubeio.client import Client
from kubeio.commands import CommandError
from kubeio.errors import ApiError
from kubeio.logs import printable
from webhook.config import Config

_NOT_LIFTED = 1
_MOST_TRIES = 5


@dataclass(frozen=True)
class _Plan:
    node: Node
    holds: list[Hold]
    kept: list[Hold]
    changes: dict[str, tuple[str, str]]


@click.command()
@click.argument("node")
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@click.option("--dry-run", is_flag=True, help="Show the change, and write nothing.")
@click.option("--force", is_flag=True, help="Also lift pauses whose owner may still be at work.")
@target_options
@namespace_option
@config_option
def unpause(
    node: str,
    yes: bool,
    dry_run: bool,
    force: bool,
    target: Target,
    namespace: str | None,
    config: Config,
) -> None:
    """Lift the abandoned pauses on NODE, and restore the settings under them.

    Exits 1 if there are pauses and it lifts none, and 2 if it could not look or write.
    """
    client = target.client()
    survey = survey_of(ClusterSource(client), config, namespace, target)
    plan = _plan(survey, node, force)
    if not plan.holds:
        _say(f"{plan.node.name} has no pause.")
        return
    for hold in plan.holds:
        _say(f"{'Keep' if hold in plan.kept else 'Lift'}: {hold}")
    if not plan.changes:
        raise CommandError("no pause is known to be abandoned; --force lifts them all the same", _NOT_LIFTED)
    for key, (before, after) in plan.changes.items():
        _say(f"  {key}: {before} -> {after}")
    if dry_run:
        _say("Dry run: nothing was written.")
        return
    if not yes:
        click.confirm(printable(f"Write this to {plan.node.name}?"), abort=True)
    _write(client, plan, lambda: _plan(survey, node, force))
    rest = " --force lifts the rest." if plan.kept else ""
    _say(f"Lifted {', '.join(hold.pause for hold in plan.holds if hold not in plan.kept)}.{rest}")


def _plan(survey: Survey, name: str, force: bool) -> _Plan:
    """The node is read before its pods, so the lock on its version covers the verdict on the owners too."""
    node = read_node(survey, name)
    pods, why_unknown = survey.pods_on({node.name})
    holds = holds_on(node.labels, None if pods is None else pods[node.name], why_unknown)
    kept = [hold for hold in holds if not (force or hold.is_abandoned)]
    patch = lifted(node.labels, [hold for hold in holds if hold not in kept])
    return _Plan(node, holds, kept, {key: (node.labels[key], value) for key, value in patch.items()})


def _write(client: Client, agreed: _Plan, plan_again: Callable[[], _Plan]) -> None:
    """Owners are judged anew for each try: one may have come back while the question was open."""
    for _ in range(_MOST_TRIES):
        plan = plan_again()
        if plan.changes != agreed.changes:
            raise CommandError(
                "the pauses or their owners have changed, so nothing was written; run it again", _NOT_LIFTED
            )
        labels = {key: after for key, (_, after) in plan.changes.items()}
        patch = {"metadata": {"resourceVersion": plan.node.version, "labels": labels}}
        try:
            client.patch(f"{NODES.path('v1')}/{plan.node.name}", patch)
            return
        except ApiError as error:
            if error.status != 409:
                raise
    raise CommandError("the node keeps changing, so nothing was written; run it again", _NOT_LIFTED)


def _say(line: str) -> None:
    click.echo(printable(line))
