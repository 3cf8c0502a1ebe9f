"""The options with which the fleet's commands find their cluster or files."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import IO

import click
from pydantic import TypeAdapter, ValidationError

from gpuwarden.fleet.nodes import Node
from gpuwarden.fleet.saved import SavedSource
from gpuwarden.fleet.source import ClusterSource, Source
from gpuwarden.fleet.survey import NoSuchNodeError, Survey
from gpuwarden.fleet.target import Target
from kubeio.commands import CommandError
from kubeio.documents import DocumentError
from kubeio.logs import shorten
from webhook.config import Config
from webhook.findings import shown
from webhook.settings import Namespace

COULD_NOT_LOOK = 2


def _valid_namespace(_context: click.Context, _parameter: click.Parameter, name: str | None) -> str | None:
    try:
        return TypeAdapter(Namespace).validate_python(name) if name else None
    except ValidationError as error:
        raise CommandError(
            f"--operator-namespace: {shown(name)} is no namespace's name", COULD_NOT_LOOK
        ) from error


def target_options(command: Callable[..., None]) -> Callable[..., None]:
    """Passes both to the command as one `target`."""

    @click.option("--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, or ~/.kube/config.")
    @click.option("--context", help="The kubeconfig's context. Default: its current one.")
    @wraps(command)
    def with_target(kubeconfig: str | None, context: str | None, **others: object) -> None:
        command(target=Target(kubeconfig, context), **others)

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


def open_source(files: Sequence[str], target: Target) -> Source:
    if not files:
        return ClusterSource(target.client())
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


def survey_of(source: Source, config: Config, namespace: str | None, target: Target) -> Survey:
    configured = config.operator_namespace if "operator_namespace" in config.model_fields_set else None
    survey = Survey(source, config, namespace or configured, target)
    if isinstance(source, SavedSource) and (kinds := source.unread_kinds):
        survey.could_not_check(f"objects of the kinds {shorten(', '.join(kinds), 200)}", "no rule reads them")
    return survey


def read_node(survey: Survey, name: str) -> Node:
    try:
        return survey.read_node(name.removeprefix("node/"))
    except NoSuchNodeError as error:
        raise CommandError(error, COULD_NOT_LOOK) from error
