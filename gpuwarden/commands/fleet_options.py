"""The options with which the fleet's commands find their cluster or files."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial, wraps
from typing import IO, Any

import click

from gpuconfig.settings.config import Config
from gpuwarden.audit.doubts import doubts_about
from gpuwarden.commands.options import checked_name, config_option, own_namespace_option
from gpuwarden.commands.progress import progress_line
from gpuwarden.fleet.fleet import Fleet
from gpuwarden.objects.kinds import Source
from gpuwarden.objects.node import node_path
from gpuwarden.objects.selectors import SelectorError, parse_selector
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.files import SavedSource
from gpuwarden.sources.reader import FleetReader, NoSuchNodeError
from gpuwarden.sources.target import ClusterTarget
from kubeio.client import Client
from kubeio.commands import CommandError, echo
from kubeio.documents import DocumentError
from kubeio.objects import Json
from kubeio.request_options import request_options

COULD_NOT_LOOK = 2
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _valid_selector(_context: click.Context, _parameter: click.Parameter, selector: str) -> str:
    try:
        parse_selector(selector)
    except SelectorError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    return selector.strip()


def target_in(given: Mapping[str, Any]) -> ClusterTarget:
    """From the values of `target_options`."""
    return ClusterTarget(**{each.name: given[each.name] for each in fields(ClusterTarget)})


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes them to the command as one `target`."""

    @click.option(
        "--kubeconfig",
        type=click.Path(readable=False),
        metavar="FILE",
        help="The kubeconfig. Default: KUBECONFIG, or ~/.kube/config.",
    )
    @click.option("--context", metavar="NAME", help="The kubeconfig's context. Default: its current one.")
    @request_options
    @wraps(command)
    def with_target(**given: Any) -> None:
        target = target_in(given)
        command(target=target, **{name: each for name, each in given.items() if name not in vars(target)})

    return with_target


namespace_option = click.option(
    "--operator-namespace",
    "namespace",
    callback=lambda context, option, name: checked_name(context, option, name or None),
    metavar="NAME",
    help="Where the GPU Operator runs. Default: look for it.",
)
_files_option = click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    type=click.Path(allow_dash=True, readable=False),
    help="Read a snapshot, or the output of `kubectl get -o json|yaml`, in place of a cluster. `-` is stdin. "
    "Repeatable.",
)
selector_option = click.option(
    "-l",
    "--selector",
    default="",
    callback=_valid_selector,
    metavar="SELECTOR",
    help="Only the nodes with these labels, as for kubectl. It is an error if none has them.",
)


def reader_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that say where a fleet is read from, passed to the command as one `reader`."""

    @rereading_options
    @wraps(command)
    def with_reader(new_reader: Callable[[], FleetReader], **others: object) -> None:
        command(reader=new_reader(), **others)

    return with_reader


def rereading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Likewise, as `new_reader`. A reader keeps what it has read, so each look needs its own."""

    @_files_option
    @target_options
    @namespace_option
    @own_namespace_option()
    @config_option
    @click.option("--no-logs", is_flag=True, help="Read no log of a failing container of the GPU stack.")
    @wraps(command)
    def with_reader(
        files: Sequence[str],
        target: ClusterTarget,
        namespace: str | None,
        own_namespace: str | None,
        config: Config,
        no_logs: bool,
        **others: object,
    ) -> None:
        if files and others.get("watch"):
            raise CommandError("--watch follows a cluster, so it cannot be combined with -f", COULD_NOT_LOOK)
        source = _open_source(files, target)
        new_reader = partial(
            FleetReader, source, config, namespace, target.flags, own_namespace, reads_logs=not no_logs
        )
        command(new_reader=new_reader, **others)

    return with_reader


def name_context(client: Client) -> None:
    """A command that writes says first where to."""
    where = f"Context {client.context}" if client.context else "The pod's own cluster"
    echo(f"{where}, at {client.host}", err=True)


def node_to_write(client: Client, given: str) -> Json:
    name = given.removeprefix("node/")
    name_context(client)
    if name.strip(".") == "" or not (found := client.find(node_path(name))):
        raise CommandError(f"there is no node {name}", COULD_NOT_LOOK)
    return found


def _open_source(files: Sequence[str], target: ClusterTarget) -> Source:
    # A decoded page has no cycles, and the collector's walks through it would triple the time to decode it.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if not files:
        return ClusterSource(target.client(), may_lag=True)
    source = SavedSource(", ".join(files) if len(files) > 1 or files[0] != "-" else "<stdin>")
    try:
        for path in files:
            place = "<stdin>" if path == "-" else path
            file: IO[bytes]
            with click.open_file(path, "rb") as file:
                source.add(file)
    except OSError as error:
        raise CommandError(f"{place}: {error.strerror}", COULD_NOT_LOOK) from error
    except DocumentError as error:
        raise CommandError(f"{place}: {error}", COULD_NOT_LOOK) from error
    return source.snapshot or source


def read_fleet(
    reader: FleetReader,
    selector: str = "",
    node: str | None = None,
    *,
    for_audit: bool = True,
    is_quick: bool = False,
) -> Fleet:
    """With `node`, a fleet of that one. `is_quick` is for a command that only shows what it finds."""
    if isinstance(reader.source, SavedSource) and (problem := reader.source.why_no_fleet()):
        raise CommandError(problem, COULD_NOT_LOOK)
    with progress_line() as show:
        reader.lists.progress = lambda plural, count: show("Read", count, plural)
        try:
            if node is None:
                fleet = reader.fleet(selector, for_audit=for_audit, doubts=doubts_about if is_quick else None)
            else:
                fleet = reader.node(node.removeprefix("node/"), for_audit=for_audit)
        except NoSuchNodeError as error:
            raise CommandError(error, COULD_NOT_LOOK) from error
        show("Checking", len(fleet.nodes), "nodes")
    # A pool that has been scaled to zero still has its template.
    if selector and not (fleet.nodes or fleet.held_before_discovery or fleet.templates):
        raise nothing_matches(selector)
    return fleet


def nothing_matches(selector: str) -> CommandError:
    return CommandError(f"no GPU node matches the selector {selector}", COULD_NOT_LOOK)
