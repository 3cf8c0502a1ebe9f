"""`gpuwarden cleanup`"""

import click

from gpuwarden.commands.fleet_options import name_context, target_options
from gpuwarden.commands.progress import progress_line
from gpuwarden.fleet.cleanup import (
    NotCleanedError,
    clean,
    leftovers_on,
    nodes_with_leftovers,
    remaining_agent,
)
from gpuwarden.fleet.target import Target
from kubeio.client import Client
from kubeio.commands import CommandError
from kubeio.errors import ApiError
from kubeio.logs import printable


@click.command()
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
@click.option("--force", is_flag=True, help="Go on despite agent pods, or a vGPU or CC change on a node.")
@click.option(
    "--wait",
    type=click.IntRange(0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for agent pods that are terminating.",
)
@target_options
def cleanup(dry_run: bool, force: bool, target: Target, wait: int = 120) -> None:
    """Remove the agents' labels, annotations and conditions from every node.

    Run it after the agents are gone. Exits 1 if anything is left, and 2 if the cluster cannot be read.
    """
    client = target.client()
    if not force and (pod := _agent_pod(client, 0 if dry_run else wait)):
        problem = f"agents still run, such as the pod {pod}, and would write everything again"
        if not dry_run:
            raise CommandError(f"{problem}; uninstall them first, or pass --force", 1)
        click.echo(f"Note: {problem}.", err=True)

    # Read first: a list's continue token may expire while thousands of nodes are written.
    nodes = list(nodes_with_leftovers(client))
    name_context(client)
    cleaned = left = 0
    for node in nodes:
        name = node["metadata"]["name"]
        try:
            removed = leftovers_on(node) if dry_run else clean(client, node, force)
        except (NotCleanedError, ApiError) as error:
            if isinstance(error, ApiError) and error.status in (401, 403) and not cleaned:
                raise
            left += 1
            click.echo(printable(f"{name}: not cleaned: {error}"), err=True)
            continue
        if removed:
            cleaned += 1
            parts = "; ".join(f"{kind} {', '.join(names)}" for kind, names in removed.items())
            click.echo(printable(f"{name}: {parts}"))
    click.echo(f"{'Would clean' if dry_run else 'Cleaned'} {cleaned} node{'s' * (cleaned != 1)}.")
    if left:
        raise CommandError(f"{left} could not be cleaned; run it again later", 1)


def _agent_pod(client: Client, wait: float) -> str | None:
    try:
        with progress_line() as show:
            return remaining_agent(
                client, wait, lambda count: show("Waiting for", count, "agent pods to end")
            )
    except ApiError as error:
        if error.status != 403:
            raise
        click.echo(
            "Note: without the right to list pods, it is unchecked that the agents are gone.", err=True
        )
        return None
