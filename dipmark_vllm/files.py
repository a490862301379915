"""The one way in which a file is written: beside its target, and renamed once it is complete."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PRIVATE = 0o600


@contextmanager
def replacing(path: Path, mode: int, draft_tag: str = "new") -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block ends well. Readers see the old contents or the new.

    A link stays a link. Writers that may run at once need a `draft_tag` each.
    """
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name}.{draft_tag}")
    draft.unlink(missing_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(target.parent)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
