"""`gpuwarden unpause`"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import click

from gpuconfig.settings.config import Config
from gpuwarden.actions.unpause import OvertakenError, UnpausePlan, lift, plans_for
from gpuwarden.audit.facts import hold_facts
from gpuwarden.commands.completion import complete_nodes
from gpuwarden.commands.fleet_options import (
    name_context,
    namespace_option,
    read_fleet,
    selector_option,
    target_options,
)
from gpuwarden.commands.options import config_option
from gpuwarden.commands.output import formats_option, reporting
from gpuwarden.commands.progress import with_bar
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.jobs import MOST_NODES_ASKED_SINGLY
from gpuwarden.sources.reader import FleetReader
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.terminal import counted
from kubeio.client import Client
from kubeio.commands import CommandError, echo
from kubeio.errors import ApiError
from kubeio.logs import printable
from kubeio.objects import Json
from kubeio.updates import KeptChangingError

_FORMAT_VERSION = 1
_NOT_LIFTED = 1


@dataclass
class Unpausing:
    """How far the command has come."""

    plans: Sequence[UnpausePlan]
    is_dry_run: bool
    written: set[str] = field(default_factory=set)
    failures: dict[str, str] = field(default_factory=dict)

    def as_json(self) -> Json:
        nodes = [
            {
                "name": plan.node.name,
                "pauses": [
                    hold_facts(hold)
                    | {"lift": hold in plan.lifting, "unproven": plan.unproven.get(hold.pause)}
                    for hold in plan.holds
                ],
                "changes": [{"key": key, "from": old, "to": new} for key, (old, new) in plan.changes.items()],
                "written": plan.node.name in self.written,
                "leavesCordon": plan.leaves_cordon,
                "error": self.failures.get(plan.node.name),
            }
            for plan in self.plans
        ]
        return {"version": _FORMAT_VERSION, "dryRun": self.is_dry_run, "nodes": nodes}


@click.command()
@click.argument("node", required=False, shell_complete=complete_nodes)
@selector_option
@click.option("--all", "every_node", is_flag=True, help="Take every node that has a pause.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before writing.")
@click.option("--dry-run", is_flag=True, help="Show the change, and write nothing.")
@click.option("--force", is_flag=True, help="Also lift pauses whose owner may still be at work.")
@target_options
@namespace_option
@config_option
@formats_option("text")
def unpause(
    node: str | None,
    yes: bool,
    dry_run: bool,
    force: bool,
    target: ClusterTarget,
    namespace: str | None,
    config: Config,
    selector: str,
    every_node: bool,
    output: str,
) -> None:
    """Lift the abandoned pauses on NODE, or on several nodes, and restore the settings under them.

    Exits 1 if there are pauses and it lifts none, or a node changed meanwhile, and 2 if it could not look
    or write.
    """
    if [node is not None, bool(selector), every_node].count(True) != 1:
        raise click.UsageError("give one of NODE, -l SELECTOR and --all")
    client = target.client()
    reader = FleetReader(ClusterSource(client), config, namespace, target.flags)
    fleet = read_fleet(reader, selector, node, for_audit=False)
    name_context(client)
    progress = Unpausing(plans_for(fleet, force), dry_run)
    with reporting(output, progress.as_json):
        if not progress.plans:
            echo(_why_nothing(fleet, is_one=node is not None))
            return
        for plan in progress.plans:
            _show(plan, is_named=node is None)
        if not (plans := [plan for plan in progress.plans if plan.changes]):
            problem = "no pause is known to be abandoned; --force lifts them all the same"
            raise CommandError(problem, _NOT_LIFTED)
        if dry_run:
            echo("Dry run: nothing was written.")
            _name_cordons(plans, fleet)
            return
        if not yes:
            where = plans[0].node.name if len(plans) == 1 else counted(len(plans), "node")
            click.confirm(printable(f"Write this to {where}?"), abort=True)
        # The plan came from a full read. For many nodes, the second look may come from the server's cache.
        source = ClusterSource(client, may_lag=len(plans) > MOST_NODES_ASKED_SINGLY)
        _lift_all(client, plans, FleetReader(source, config, namespace), fleet, progress)


def _why_nothing(fleet: Fleet, is_one: bool) -> str:
    if is_one:
        return f"{fleet.nodes[0].name} has no pause."
    return f"No pause on {counted(len(fleet.nodes), 'GPU node')}."


def _show(plan: UnpausePlan, is_named: bool) -> None:
    indent = "  " * is_named
    if is_named:
        echo(plan.node.name)
    for hold in plan.holds:
        echo(f"{indent}{'Lift' if hold in plan.lifting else 'Keep'}: {hold}")
        if hold in plan.lifting and hold.pause in plan.unproven:
            echo(f"{indent}  Not proven safe: {plan.unproven[hold.pause]}")
    for key, (before, after) in plan.changes.items():
        echo(f"{indent}  {key}: {before} -> {after}")


def _lift_all(
    client: Client, plans: Sequence[UnpausePlan], reader: FleetReader, fleet: Fleet, progress: Unpausing
) -> None:
    try:
        for plan in with_bar(plans, "Lifting"):
            try:
                lift(client, plan, reader)
                progress.written.add(plan.node.name)
            except (OvertakenError, KeptChangingError, ApiError) as error:
                if isinstance(error, ApiError) and not progress.written:
                    raise
                progress.failures[plan.node.name] = str(error)
    finally:
        if done := [plan for plan in plans if plan.node.name in progress.written]:
            pauses = ", ".join(dict.fromkeys(hold.pause for plan in done for hold in plan.lifting))
            where = f" on {counted(len(done), 'node')}" if len(plans) > 1 else ""
            has_rest = any(len(plan.lifting) < len(plan.holds) for plan in done)
            echo(f"Lifted {pauses}{where}.{' --force lifts the rest.' * has_rest}")
            _name_cordons(done, fleet)
    failures = [f"{name}: {error}" for name, error in progress.failures.items()]
    for failure in failures[:-1]:
        echo(f"Error: {failure}", err=True)
    if failures:
        raise CommandError(failures[-1], _NOT_LIFTED)


def _name_cordons(plans: Sequence[UnpausePlan], fleet: Fleet) -> None:
    for name in (plan.node.name for plan in plans if plan.leaves_cordon):
        echo(f"{name} is still cordoned, perhaps by the driver manager. Once its driver works, run:")
        echo(f"  {fleet.cluster.cures.kubectl('uncordon', name)}")
