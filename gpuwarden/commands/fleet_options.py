"""The options with which the fleet's commands find their cluster or files."""

import gc
from collections.abc import Callable, Sequence
from functools import wraps
from typing import IO

import click
from pydantic import TypeAdapter, ValidationError

from gpuconfig.settings.config import Config
from gpuconfig.settings.section import Namespace
from gpuwarden.objects.kinds import Source
from gpuwarden.objects.node import Node
from gpuwarden.objects.selectors import SelectorError, parse_selector
from gpuwarden.sources.cluster import ClusterSource
from gpuwarden.sources.files import SavedSource
from gpuwarden.sources.reader import NoSuchNodeError, Survey
from gpuwarden.sources.target import ClusterTarget
from kubeio.client import Client
from kubeio.commands import CommandError
from kubeio.documents import DocumentError
from kubeio.logs import printable, shown

COULD_NOT_LOOK = 2
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def _valid_namespace(_context: click.Context, _parameter: click.Parameter, name: str | None) -> str | None:
    try:
        return TypeAdapter(Namespace).validate_python(name) if name else None
    except ValidationError as error:
        raise CommandError(
            f"--operator-namespace: {shown(name)} is no namespace's name", COULD_NOT_LOOK
        ) from error


def _valid_selector(_context: click.Context, _parameter: click.Parameter, selector: str) -> str:
    try:
        parse_selector(selector)
    except SelectorError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
    return selector.strip()


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes both to the command as one `target`."""

    @click.option("--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, or ~/.kube/config.")
    @click.option("--context", help="The kubeconfig's context. Default: its current one.")
    @wraps(command)
    def with_target(kubeconfig: str | None, context: str | None, **others: object) -> None:
        command(target=ClusterTarget(kubeconfig, context), **others)

    return with_target


namespace_option = click.option(
    "--operator-namespace",
    "namespace",
    callback=_valid_namespace,
    help="Where the GPU Operator runs. Default: look for it.",
)
files_option = click.option(
    "-f",
    "--file",
    "files",
    multiple=True,
    type=click.Path(allow_dash=True, readable=False),
    help="Read the output of `kubectl get -o json|yaml` in place of a cluster. `-` is stdin. Repeatable.",
)
selector_option = click.option(
    "-l",
    "--selector",
    default="",
    callback=_valid_selector,
    help="Only the nodes with these labels, as for kubectl.",
)
output_option = click.option(
    "-o", "--output", type=click.Choice(["table", "json"]), default="table", show_default=True
)


def name_context(client: Client) -> None:
    """A command that writes says first where to."""
    where = f"Context {client.context}" if client.context else "The pod's own cluster"
    click.echo(printable(f"{where}, at {client.host}"), err=True)


def open_source(files: Sequence[str], target: ClusterTarget) -> Source:
    # A decoded page has no cycles, and the collector's walks through it would triple the time to decode it.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if not files:
        return ClusterSource(target.client(), may_lag=True)
    source = SavedSource()
    try:
        for path in files:
            place = "<stdin>" if path == "-" else path
            file: IO[bytes]
            with click.open_file(path, "rb") as file:
                source.add(file)
        place = ", ".join(files) if len(files) > 1 else place
        source.require_nodes()
    except OSError as error:
        raise CommandError(f"{place}: {error.strerror}", COULD_NOT_LOOK) from error
    except DocumentError as error:
        raise CommandError(f"{place}: {error}", COULD_NOT_LOOK) from error
    return source


def survey_of(source: Source, config: Config, namespace: str | None, target: ClusterTarget) -> Survey:
    configured = config.operator_namespace if "operator_namespace" in config.model_fields_set else None
    return Survey(source, config, namespace or configured, target)


def read_node(survey: Survey, name: str) -> Node:
    try:
        return survey.read_node(name.removeprefix("node/"))
    except NoSuchNodeError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
