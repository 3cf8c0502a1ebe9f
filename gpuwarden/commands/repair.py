"""`gpuwarden repair`"""

from collections.abc import Sequence
from datetime import UTC, datetime

import click

from gpulabels.repair import RepairStage
from gpuwarden.actions import repair as repairing
from gpuwarden.commands.completion import complete_nodes
from gpuwarden.commands.fleet_options import (
    node_to_write,
    target_options,
)
from gpuwarden.commands.output import output_option, print_json
from gpuwarden.fleet.cures import Cures
from gpuwarden.objects.kinds import NODES
from gpuwarden.objects.node import Node
from gpuwarden.objects.occupant import Occupant
from gpuwarden.repair.record import repair_on
from gpuwarden.repair.requests import why_reboot_may_come
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.pool_reader import glance_at
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.repairs import is_in_repair, print_repairs, repairs_among
from gpuwarden.views.terminal import stdout_console
from kubeio.client import Client
from kubeio.commands import CommandError, echo
from kubeio.errors import ApiError

_FORMAT_VERSION = 1
_REFUSED = 1


@click.group(invoke_without_command=True)
@target_options
@output_option
def repair(target: ClusterTarget, output: str) -> None:
    """List the nodes in repair, with their stage and what each waits for.

    Exits 2 if it could not look.
    """
    if subcommand := click.get_current_context().invoked_subcommand:
        if target != ClusterTarget():  # They would be dropped, and the write would go to another cluster.
            raise click.UsageError(f"put --kubeconfig, --context, --as and the like after `{subcommand}`")
        return
    client = target.client()
    nodes = list(filter(is_in_repair, map(Node.of, ClusterSource(client).items(NODES))))
    repairs = repairs_among(nodes, _pods_on(client, nodes))
    if output == "json":
        print_json({"version": _FORMAT_VERSION, "repairs": repairs})
    else:
        print_repairs(stdout_console(), repairs, Cures("", target.flags))


@repair.command()
@click.argument("node", shell_complete=complete_nodes)
@target_options
def approve(node: str, target: ClusterTarget) -> None:
    """Let the controller empty NODE and ask for its reboot, once.

    Exits 1 if no repair of NODE can be approved, and 2 if it could not look or write.
    """
    client = target.client()
    found = node_to_write(client, node)
    try:
        repairing.approve(client, found)
    except repairing.NotApprovedError as error:
        raise CommandError(error, _REFUSED) from error
    echo(f"Approved one request for {found['metadata']['name']}. It is made once the node is empty.")


@repair.command()
@click.argument("node", shell_complete=complete_nodes)
@target_options
def withdraw(node: str, target: ClusterTarget) -> None:
    """Take back the request for NODE's reboot. The node stays closed.

    Exits 2 if it could not look or write.
    """
    client = target.client()
    name = (found := node_to_write(client, node))["metadata"]["name"]
    if stored := repairing.withdraw(client, found):
        why = why_reboot_may_come(Node.of(stored), datetime.now(UTC))
        echo(f"Withdrew the request for {name}." + (why and f" It stays closed, as {why}."))
    else:
        echo(f"No request stands for {name}.")


def _pods_on(client: Client, nodes: Sequence[Node]) -> dict[str, list[Occupant]]:
    emptying = (each for each in nodes if (it := repair_on(each)) and it.stage is RepairStage.CLOSED)
    try:
        return {each.name: glance_at(client, each.name) for each in emptying}
    except ApiError as error:
        if error.status != 403:
            raise
        echo("Note: without the right to list pods, those that a repair waits for are not named.", err=True)
        return {}
