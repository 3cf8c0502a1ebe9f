"""`gpuwarden release`"""

import sys
from dataclasses import dataclass

import click

from gpulabels.agent import FAILURE_LABEL, RELEASE_ANNOTATION
from gpulabels.rollout import hold_in
from gpuwarden.actions import release as releasing
from gpuwarden.actions.release import NotReleasedError, Release
from gpuwarden.actions.repair import withdraw
from gpuwarden.commands.completion import complete_nodes
from gpuwarden.commands.fleet_options import node_to_write, target_options
from gpuwarden.commands.output import formats_option, reporting
from gpuwarden.fleet.quarantine import describe_closure
from gpuwarden.objects.node import Node, node_path
from gpuwarden.repair.requests import is_requested
from gpuwarden.sources.target import ClusterTarget
from kubeio.client import Client
from kubeio.commands import CommandError, echo
from kubeio.errors import KubeError
from kubeio.objects import Json

_FORMAT_VERSION = 1
_NOT_RELEASED = 1
_ABOUT_CORDON = " Its cordon is not the controller's, so it stays."


@dataclass
class Releasing:
    """What the command has written so far."""

    seen: Node
    is_dry_run: bool
    force: bool
    has_withdrawn: bool = False
    released: str = ""
    """The failure's id."""
    has_reopened: bool = False

    @property
    def deeds(self) -> list[str]:
        told = (
            "withdrew the request for a reboot" * self.has_withdrawn,
            self.released and f"released the failure {self.released}",
            ("reopened the node" + " with --force" * self.force) * self.has_reopened,
        )
        return list(filter(None, told))

    def as_json(self) -> Json:
        return {
            "version": _FORMAT_VERSION,
            "node": self.seen.name,
            "dryRun": self.is_dry_run,
            "failureId": self.seen.all_labels.get(FAILURE_LABEL),
            "wasClosed": releasing.is_reopenable(self.seen),
            "withdrewReboot": self.has_withdrawn,
            "released": bool(self.released),
            "reopened": self.has_reopened,
        }


@click.command()
@click.argument("node", shell_complete=complete_nodes)
@click.option("--failure", metavar="ID", help="Refuse unless the node's failure has this id.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. It asks only at a terminal.")
@click.option("--dry-run", is_flag=True, help="Show the failure, and write nothing.")
@click.option(
    "--force",
    is_flag=True,
    help="Write even during a vGPU or CC change, and reopen a node that may yet reboot or has no agent.",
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
@formats_option("text")
def release(
    node: str,
    failure: str | None,
    yes: bool,
    dry_run: bool,
    force: bool,
    target: ClusterTarget,
    wait: int,
    output: str,
) -> None:
    """Say that the failure of NODE has been dealt with, and reopen NODE if the controller has closed it.

    The agent forgets the Xids of that failure. What NVML still shows, and any later fault, stays.
    Exits 1 if it refuses or the node stays closed, and 2 if it could not look or write.
    """
    client = target.client()
    found = node_to_write(client, node)
    progress = Releasing(Node.of(found), dry_run, force)
    with reporting(output, progress.as_json):
        try:
            plan = releasing.plan_release(found, force=force, only=failure)
            if not _has_work(progress.seen, plan, force):
                return
            if dry_run:
                echo("Dry run: nothing was written.")
                return
            if not yes and sys.stdin and sys.stdin.isatty():
                click.confirm("Has it been dealt with?", abort=True)
            _write(client, found, plan, wait, progress)
        except NotReleasedError as error:
            raise CommandError(error, _NOT_RELEASED) from error


def _has_work(seen: Node, plan: Release | None, force: bool) -> bool:
    """Also says what it is."""
    name = seen.name
    if plan:
        echo(f"Failure {plan.failure_id} of {name}: {plan.message}")
    elif is_requested(seen):
        echo(f"{name} has no failure to release, and a request for its reboot stands.")
    elif releasing.plan_reopening(seen, force=force, is_unanswered=force):
        echo(f"{name} has no failure to release, and {describe_closure(seen) or 'is on record as closed'}.")
    else:
        echo(f"{name} has no failure to release.{_ABOUT_CORDON * seen.is_cordoned}")
        return False
    return True


def _write(client: Client, found: Json, plan: Release | None, wait: int, progress: Releasing) -> None:
    seen, force = progress.seen, progress.force
    try:
        if withdraw(client, client.find(node_path(seen.name)) or found):  # The question may have taken long.
            echo("Withdrew the request for its reboot.")
            progress.has_withdrawn = True
        if plan and _release(client, plan, force):
            progress.released = plan.failure_id
        if releasing.is_reopenable(seen):
            progress.has_reopened = _reopen(client, seen.name, force, wait if plan else None)
    finally:
        try:
            if progress.deeds:
                releasing.record_release(client, seen, progress.deeds)
        except KubeError as error:
            echo(f"Note: no Event records this release: {error}", err=True)


def _release(client: Client, plan: Release, force: bool) -> bool:
    if is_written := releasing.write_release(client, plan, force=force):
        echo("Released. The agent now forgets its Xids; a fault that NVML still shows keeps the node failed.")
    else:
        echo("The failure has ended meanwhile, so nothing was written.")
    return is_written


def _reopen(client: Client, name: str, force: bool, wait: int | None) -> bool:
    """`wait` is None if the agent was asked nothing."""
    failed = None if wait is None else releasing.await_agent(client, name, wait)
    # An agent that lives removes the annotation, whatever it makes of it.
    is_unanswered = failed is not None and RELEASE_ANNOTATION in failed.annotations
    if failed and not (force and is_unanswered):
        cure = (
            "its agent did not answer, and --force reopens it all the same"
            if is_unanswered
            else "run this again once it is healthy"
        )
        raise NotReleasedError(f"{name} is still failed, so it stays closed; {cure}")
    is_reopened = releasing.reopen(
        client, name, force=force, is_unanswered=force and (is_unanswered or wait is None)
    )
    echo(f"Reopened {name}." if is_reopened else f"{name} is open already.")
    if (found := client.find(node_path(name))) and hold_in(Node.of(found).annotations):
        echo("A rollout still holds it closed: see `gpuwarden rollout status`.")
    return is_reopened
