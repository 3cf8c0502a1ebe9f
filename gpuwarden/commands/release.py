"""`gpuwarden release`"""

import sys

import click

from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, name_context, target_options
from gpuwarden.fleet.release import NotReleasedError, node_path, plan_release, write_release
from gpuwarden.fleet.target import Target
from kubeio.commands import CommandError
from kubeio.logs import printable

_NOT_RELEASED = 1


@click.command()
@click.argument("node")
@click.option("--failure", metavar="ID", help="Refuse unless the node's failure has this id.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. It asks only at a terminal.")
@click.option("--dry-run", is_flag=True, help="Show the failure, and write nothing.")
@click.option("--force", is_flag=True, help="Write even during a vGPU or CC change.")
@target_options
def release(node: str, failure: str | None, yes: bool, dry_run: bool, force: bool, target: Target) -> None:
    """Tell the agent of NODE that its present failure has been dealt with.

    The agent forgets the Xids of that failure. What NVML still shows, and any later fault, stays.
    Exits 1 if it refuses, and 2 if it could not look or write.
    """
    client, name = target.client(), node.removeprefix("node/")
    name_context(client)
    if name.strip(".") == "" or not (found := client.find(node_path(name))):
        raise CommandError(f"there is no node {name}", COULD_NOT_LOOK)
    try:
        if not (plan := plan_release(found, force=force, only=failure)):
            _say(f"{name} has no failure to release.")
            return
        _say(f"Failure {plan.failure_id} of {name}: {plan.message}")
        if dry_run:
            _say("Dry run: nothing was written.")
            return
        if not yes and sys.stdin and sys.stdin.isatty():
            click.confirm("Has it been dealt with?", abort=True)
        is_written = write_release(client, plan, force=force)
    except NotReleasedError as error:
        raise CommandError(error, _NOT_RELEASED) from error
    if is_written:
        _say("Released. The agent now forgets its Xids; a fault that NVML still shows keeps the node failed.")
    else:
        _say("The failure has ended meanwhile, so nothing was written.")


def _say(line: str) -> None:
    click.echo(printable(line))
