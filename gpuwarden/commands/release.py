"""`gpuwarden release`"""

import sys

import click

from gpuwarden.actions import release as releasing
from gpuwarden.actions.release import NotReleasedError, Release
from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, name_context, target_options
from gpuwarden.fleet.quarantine import describe_closure, is_closed
from gpuwarden.objects.node import Node, node_path
from gpuwarden.sources.cluster import ClusterTarget
from kubeio.client import Client
from kubeio.commands import CommandError, echo

_NOT_RELEASED = 1
_ABOUT_CORDON = " Its cordon is not the controller's, so it stays."


@click.command()
@click.argument("node")
@click.option("--failure", metavar="ID", help="Refuse unless the node's failure has this id.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. It asks only at a terminal.")
@click.option("--dry-run", is_flag=True, help="Show the failure, and write nothing.")
@click.option(
    "--force",
    is_flag=True,
    help="Write even during a vGPU or CC change, and reopen a node of unknown health.",
)
@click.option(
    "--wait",
    type=click.IntRange(0),
    default=20,
    show_default=True,
    metavar="SECONDS",
    help="How long a closed node's agent gets to find it healthy.",
)
@target_options
def release(
    node: str, failure: str | None, yes: bool, dry_run: bool, force: bool, target: ClusterTarget, wait: int
) -> None:
    """Say that the failure of NODE has been dealt with, and reopen NODE if the controller has closed it.

    The agent forgets the Xids of that failure. What NVML still shows, and any later fault, stays.
    Exits 1 if it refuses or the node stays closed, and 2 if it could not look or write.
    """
    client, name = target.client(), node.removeprefix("node/")
    name_context(client)
    if name.strip(".") == "" or not (found := client.find(node_path(name))):
        raise CommandError(f"there is no node {name}", COULD_NOT_LOOK)
    seen = Node.of(found)
    try:
        if plan := releasing.plan_release(found, force=force, only=failure):
            echo(f"Failure {plan.failure_id} of {name}: {plan.message}")
        elif releasing.plan_reopening(seen, force=force):
            echo(f"{name} has no failure now, and {describe_closure(seen) or 'is on record as closed'}.")
        else:
            echo(f"{name} has no failure to release.{_ABOUT_CORDON * seen.is_cordoned}")
            return
        if dry_run:
            echo("Dry run: nothing was written.")
            return
        if not yes and sys.stdin and sys.stdin.isatty():
            click.confirm("Has it been dealt with?", abort=True)
        if plan:
            _release(client, plan, force)
        if is_closed(seen):
            _reopen(client, name, force, wait if plan else 0)
    except NotReleasedError as error:
        raise CommandError(error, _NOT_RELEASED) from error


def _release(client: Client, plan: Release, force: bool) -> None:
    if releasing.write_release(client, plan, force=force):
        echo("Released. The agent now forgets its Xids; a fault that NVML still shows keeps the node failed.")
    else:
        echo("The failure has ended meanwhile, so nothing was written.")


def _reopen(client: Client, name: str, force: bool, wait: int) -> None:
    if not releasing.has_recovered(client, name, wait):
        raise NotReleasedError(
            f"{name} is still failed, so it stays closed; run this again once it is healthy"
        )
    echo(f"Reopened {name}." if releasing.reopen(client, name, force=force) else f"{name} is open already.")
