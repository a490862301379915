"""Showing progress on standard error."""

import sys
from collections.abc import Iterable, Iterator
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")

_QUIET_SECONDS = 1.0  # a shorter job shows nothing, and does not pay for importing Rich


def progress_bar() -> "Progress":
    """It shows on a terminal only."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not sys.stderr.isatty()
    )


def with_progress(items: Iterable[T], doing: str) -> Iterator[T]:
    remaining = iter(items)
    shown_from = monotonic() + _QUIET_SECONDS
    for done, item in enumerate(remaining, 1):
        yield item
        if monotonic() > shown_from:
            with progress_bar() as progress:
                yield from progress.track(remaining, completed=done, description=doing)
