"""Where a measuring command saves its JSON and its plot."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from dipmark_vllm.cli.reading import key_files
from dipmark_vllm.errors import DipmarkError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_destinations(
    output: Path | None, plot: Path | None, config: Path | None, inputs: Sequence[Path | None] = ()
) -> None:
    """A run takes minutes, so whatever would lose its result is refused before it starts."""
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise DipmarkError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}.")
    if plot and not find_spec("matplotlib"):
        raise DipmarkError("--plot needs Matplotlib: install dipmark-vllm with the extra `plots`.")
    for path in filter(None, (output, plot)):
        if path.resolve() in {each.resolve() for each in (*inputs, *key_files(config)) if each}:
            raise DipmarkError(f"Writing {path} would overwrite one of this run's inputs.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise DipmarkError(f"Cannot write {path}: it is a folder, or its folder is missing or read-only.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DipmarkError(f"Cannot write {path}: {error.strerror}") from None
