"""`gpuwarden snapshot`, which saves what the fleet's commands read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.filesize import decimal

from gpuconfig.settings.config import Config
from gpuwarden.commands.fleet_options import COULD_NOT_LOOK, namespace_option, target_options
from gpuwarden.commands.options import config_option, own_namespace_option
from gpuwarden.commands.progress import progress_line
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.snapshot.recording import take_snapshot
from gpuwarden.sources.snapshot.saving import check_writable, save
from gpuwarden.sources.target import ClusterTarget
from kubeio.commands import CommandError, echo


@click.command()
@click.option("--output", required=True, metavar="FILE", help="Where to save it. A file there is replaced.")
@click.option("--logs", is_flag=True, help="Add one masked line for each failing container of the GPU stack.")
@target_options
@namespace_option
@own_namespace_option()
@config_option
def snapshot(
    output: str,
    logs: bool,
    target: ClusterTarget,
    namespace: str | None,
    own_namespace: str | None,
    config: Config,
) -> None:
    """Save what status, audit and explain NODE read, for a bug report. Changes nothing in the cluster.

    `gpuwarden status -f FILE` and the other two then give the result that they gave on the cluster.
    The file holds only the fields that the checks read, and says what those are.

    Exits 2 if it could not look, or could not write the file.
    """
    if output == "-":
        raise CommandError("--output takes the name of a file", COULD_NOT_LOOK)
    with _writing(output):
        check_writable(Path(output))
    with progress_line() as show:
        cluster = ClusterSource(target.client())
        taken = take_snapshot(cluster, config, namespace, own_namespace, with_logs=logs, progress=show)
    with _writing(output):
        size = save(taken, Path(output))
    echo(f"Saved {output} ({decimal(size)}). Read it before you share it. It holds:")
    for line in taken.holds:
        echo(f"- {line}")


@contextmanager
def _writing(output: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {output}: {error.strerror}", COULD_NOT_LOOK) from error
