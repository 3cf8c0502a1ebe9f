"""Progress on stderr, if that is a terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, SpinnerColumn, TextColumn

T = TypeVar("T")


def _progress(*columns: ProgressColumn) -> Progress:
    stderr = Console(stderr=True)
    return Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal, redirect_stdout=False
    )


@contextmanager
def progress_line() -> Iterator[Callable[[str, int, str], None]]:
    """Yields a function that takes a verb, a count and a noun."""
    with _progress(SpinnerColumn(), TextColumn("{task.description}")) as progress:
        task = progress.add_task("Connecting", total=None)
        yield lambda verb, count, noun: progress.update(task, description=f"{verb} {count:,} {noun}")


def with_bar(items: Sequence[T], description: str) -> Iterator[T]:
    with _progress(TextColumn(description), BarColumn(), MofNCompleteColumn()) as progress:
        yield from progress.track(items)
