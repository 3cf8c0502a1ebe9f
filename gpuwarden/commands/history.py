"""`gpuwarden history`"""

import click

from gpuwarden.commands.completion import complete_nodes
from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, target_options
from gpuwarden.commands.options import own_namespace_option
from gpuwarden.commands.output import output_option, print_json
from gpuwarden.history.node import NoHistoryError, as_json, print_history, read_history
from gpuwarden.sources.target import ClusterTarget
from gpuwarden.views.terminal import stdout_console
from kubeio.commands import CommandError


@click.command()
@click.argument("node", shell_complete=complete_nodes)
@click.option("--all-sources", is_flag=True, help="Also show the Events of the kubelet and other programs.")
@own_namespace_option("-n")
@target_options
@output_option
def history(
    node: str, all_sources: bool, own_namespace: str | None, target: ClusterTarget, output: str
) -> None:
    """Show NODE's Events and GPU failures, and which program last wrote each of its nvidia.com/ labels.

    Exits 2 if it could not look.
    """
    try:
        found = read_history(
            target.client(), node.removeprefix("node/"), own_namespace, all_sources=all_sources
        )
    except NoHistoryError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    if output == "json":
        print_json(as_json(found))
    else:
        print_history(stdout_console(), found)
