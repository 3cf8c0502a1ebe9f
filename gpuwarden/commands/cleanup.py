"""`gpuwarden cleanup`"""

import sys
from collections.abc import Callable, Sequence

import click

from gpuwarden.actions.cleanup import (
    NotCleanedError,
    clean,
    leftovers_on,
    nodes_with_leftovers,
    remaining_agent,
    remaining_controller,
    risk_of_reopening,
    why_left,
)
from gpuwarden.actions.repair import withdraw
from gpuwarden.commands.fleet_options import name_context, target_options
from gpuwarden.commands.options import own_namespace_option
from gpuwarden.commands.progress import progress_line
from gpuwarden.fleet.closing import has_only_rollouts_cordon
from gpuwarden.fleet.quarantine import has_our_cordon
from gpuwarden.objects.node import Node
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.find_installation import USUAL_NAMESPACE, Installation
from gpuwarden.sources.target import ClusterTarget
from kubeio.client import Client
from kubeio.commands import CommandError, echo
from kubeio.errors import ApiError
from kubeio.objects import Json
from kubeio.updates import KeptChangingError

_Find = Callable[[Client, Installation, float, Callable[[int], None]], str | None]
_UNCHECKED = {
    "agent": "Note: without the right to list pods, it is unchecked that the agents are gone.",
    "controller": "Note: without the right to list Deployments and pods, the controller may still run.",
}


@click.command()
@click.option("--dry-run", is_flag=True, help="List what would be removed, and change nothing.")
@click.option(
    "--force", is_flag=True, help="Go on despite our running pods, or a change under way on a node."
)
@click.option(
    "--controller-only", is_flag=True, help="Leave what the agents wrote, so that they may go on running."
)
@click.option(
    "-y",
    "--yes",
    is_flag=True,
    help="Do not ask before a failed node is reopened. It asks only at a terminal.",
)
@click.option(
    "--wait",
    type=click.IntRange(0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for our pods that are terminating.",
)
@own_namespace_option()
@target_options
def cleanup(
    dry_run: bool,
    force: bool,
    target: ClusterTarget,
    wait: int,
    controller_only: bool,
    yes: bool,
    own_namespace: str | None,
) -> None:
    """Remove what the agents, the controller and rollouts wrote, and the start-up taint, from every node.

    Run it after they are gone. Exits 1 if anything is left, and 2 if the cluster cannot be read.
    """
    client = target.client()
    if not force:
        installation = Installation(ClusterSource(client), own_namespace)
        _insist_they_are_gone(client, installation, 0 if dry_run else wait, controller_only, dry_run)

    # Read first: a list's continue token may expire while thousands of nodes are written.
    nodes = list(nodes_with_leftovers(client, controller_only))
    name_context(client)
    # Before any question, as nothing else would now withdraw a request if a pod arrived.
    nodes = nodes if dry_run else [_without_request(client, each) for each in nodes]
    _warn_of_reopening([node for node in map(Node.of, nodes) if not why_left(node, force)], dry_run, not yes)
    cleaned = left = 0
    for node in nodes:
        name = node["metadata"]["name"]
        if dry_run and (why := why_left(Node.of(node), force)):
            echo(f"{name}: would not be cleaned: {why}", err=True)
            continue
        try:
            removed = (
                leftovers_on(node, controller_only)
                if dry_run
                else clean(client, node, force, controller_only)
            )
        except (NotCleanedError, ApiError) as error:
            if isinstance(error, ApiError) and error.status in (401, 403) and not cleaned:
                raise
            left += 1
            echo(f"{name}: not cleaned: {error}", err=True)
            continue
        if removed:
            cleaned += 1
            parts = "; ".join(f"{kind} {', '.join(names)}" for kind, names in removed.items())
            echo(f"{name}: {parts}")
    click.echo(f"{'Would clean' if dry_run else 'Cleaned'} {cleaned} node{'s' * (cleaned != 1)}.")
    if left:
        raise CommandError(f"{left} could not be cleaned; run it again later", 1)


def _without_request(client: Client, node: Json) -> Json:
    try:
        if stored := withdraw(client, node):
            echo(f"{node['metadata']['name']}: withdrew the request for its reboot")
            return stored
    except (ApiError, KeptChangingError) as error:
        echo(f"{node['metadata']['name']}: cannot withdraw the request for its reboot: {error}", err=True)
    return node


def _insist_they_are_gone(
    client: Client, installation: Installation, wait: float, controller_only: bool, dry_run: bool
) -> None:
    if installation.is_guessed:
        echo(
            f"Note: looking for our pods in {USUAL_NAMESPACE}. If they ran elsewhere, pass --namespace.",
            err=True,
        )
    if not controller_only and (pod := _remaining(remaining_agent, client, installation, wait, "agent")):
        problem = f"agents still run, such as the pod {pod}, and would write everything again"
        _insist(problem, "uninstall them first, leave them out with --controller-only", dry_run)
    if running := _remaining(remaining_controller, client, installation, wait, "controller"):
        problem = f"the controller still runs as {running}, and would close the failed nodes again"
        _insist(problem, "delete its Deployment first", dry_run)


def _insist(problem: str, cure: str, dry_run: bool) -> None:
    if not dry_run:
        raise CommandError(f"{problem}; {cure}, or pass --force", 1)
    echo(f"Note: {problem}.", err=True)


def _remaining(find: _Find, client: Client, installation: Installation, wait: float, who: str) -> str | None:
    try:
        with progress_line() as show:
            return find(
                client, installation, wait, lambda count: show("Waiting for", count, f"{who} pods to end")
            )
    except ApiError as error:
        if error.status != 403:
            raise
        click.echo(_UNCHECKED[who], err=True)
        return None


def _warn_of_reopening(nodes: Sequence[Node], dry_run: bool, may_ask: bool) -> None:
    risks = [(node, risk) for node in nodes if (risk := risk_of_reopening(node))]
    if not risks:
        return
    for node, risk in risks:
        when = " once the cordon that someone else laid is lifted" * (
            node.is_cordoned and not has_our_cordon(node) and not has_only_rollouts_cordon(node)
        )
        echo(f"Warning: {node.name} {risk}, and will take new pods again{when}.", err=True)
    # On a node that is cordoned already, that command writes nothing.
    when = "as soon as it is open" if any(node.is_cordoned for node, _ in risks) else "afterwards"
    click.echo(f"To keep such a node closed, run `kubectl cordon` on it {when}.", err=True)
    if may_ask and not dry_run and sys.stdin and sys.stdin.isatty():
        click.confirm("Reopen them?" if len(risks) > 1 else "Reopen it?", abort=True, err=True)
