"""`-o json`, and what becomes of a command's sentences under it."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

import click

from kubeio.commands import CommandError
from kubeio.errors import KubeError
from kubeio.objects import Json


def formats_option(usual: str, *others: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return click.option(
        "-o",
        "--output",
        type=click.Choice([usual, "json", *others]),
        default=usual,
        show_default=True,
        help="The format. JSON is for scripts, and has a version.",
    )


output_option = formats_option("table")


def print_json(document: Json) -> None:
    click.echo(json.dumps(document, indent=2))


@contextmanager
def reporting(output: str, outcome: Callable[[], Json]) -> Iterator[None]:
    """For a command that writes. Under `-o json` its sentences go to stderr, and `outcome` to stdout.

    That is printed after a failure too, since some of the writes may have been made.
    """
    if output != "json":
        yield
        return
    error = None
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (CommandError, KubeError) as failure:
        error = str(failure)
        raise
    except BaseException:
        error = "aborted"
        raise
    finally:
        print_json(outcome() | {"error": error})
