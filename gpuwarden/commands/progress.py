"""Progress on stderr, if that is a terminal."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, SpinnerColumn, TextColumn

T = TypeVar("T")

_is_wanted = ContextVar("is_wanted", default=True)


def _progress(*columns: ProgressColumn) -> Progress:
    stderr = Console(stderr=True)
    is_shown = stderr.is_terminal and _is_wanted.get()
    return Progress(*columns, console=stderr, transient=True, disable=not is_shown, redirect_stdout=False)


@contextmanager
def without_progress() -> Iterator[None]:
    """For work behind a live screen, which a second one would garble."""
    before = _is_wanted.set(False)
    try:
        yield
    finally:
        _is_wanted.reset(before)


@contextmanager
def progress_line() -> Iterator[Callable[[str, int, str], None]]:
    """Yields a function that takes a verb, a count and a noun."""
    with _progress(SpinnerColumn(), TextColumn("{task.description}")) as progress:
        task = progress.add_task("Connecting", total=None)
        yield lambda verb, count, noun: progress.update(task, description=f"{verb} {count:,} {noun}")


def with_bar(items: Sequence[T], description: str) -> Iterator[T]:
    with _progress(TextColumn(description), BarColumn(), MofNCompleteColumn()) as progress:
        yield from progress.track(items)
