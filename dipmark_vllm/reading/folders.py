"""The files to check under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

_HIDDEN = (".", "~$", "__MACOSX")  # ~$ is Word's lock


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN) and name not in (".", "..")


def files_under(folder: Path) -> Iterator[Path]:
    """In order of name.

    A folder that cannot be listed stands for itself, so that reading it gives the error.
    """
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        yield folder
        return
    for path in (folder / name for name in names if not is_hidden(name)):
        if path.is_dir() and not path.is_symlink():
            yield from files_under(path)
        elif path.is_file():
            yield path
