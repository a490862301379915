"""The files to check under a folder, and the files that no person wrote."""

import os
from collections.abc import Iterator
from pathlib import Path

_HIDDEN = (".", "~$", "__MACOSX", "Thumbs.db", "desktop.ini")  # ~$ is Word's lock
_JUNK_NAMES = ("._", ".DS_Store", ".~lock.", "~$", "Thumbs.db", "desktop.ini")
_JUNK_SIGNATURES = (b"\0\5\x16\7", b"\0\0\0\1Bud1")  # of the first two
_LARGEST_LOCK_BYTES = 400
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_WORD_STREAM = "WordDocument".encode("utf-16-le")


def is_junk(name: str, data: bytes) -> bool:
    """Whether a system left this in an archive. A name alone does not say so, as anyone can choose it."""
    name = name.rpartition("/")[2]
    looks_like_junk = len(data) <= _LARGEST_LOCK_BYTES or data.startswith(_JUNK_SIGNATURES)
    holds_thumbnails = name == "Thumbs.db" and data.startswith(_OLE_SIGNATURE) and _WORD_STREAM not in data
    return (name.startswith(_JUNK_NAMES) and looks_like_junk) or holds_thumbnails


def files_under(folder: Path) -> Iterator[Path]:
    """All but the hidden ones, in order of name. Links are followed, and no folder is entered twice.

    A folder that cannot be listed stands for itself, and so does a link to one that is above `folder`.
    """
    top = Path(os.path.realpath(folder))
    entered = set()

    def walk(path: Path) -> Iterator[Path]:
        real = Path(os.path.realpath(path))
        comes_by_its_own_name = real.is_relative_to(top) and real != top / path.relative_to(folder)
        if real in entered or (comes_by_its_own_name and not _has_hidden_part(real.relative_to(top))):
            return
        entered.add(real)
        names = None if real in top.parents else _names_in(path)
        if names is None:
            yield path
        for inner in (path / name for name in names or () if not name.startswith(_HIDDEN)):
            yield from walk(inner) if os.path.isdir(inner) else [inner]

    return walk(folder)


def _names_in(folder: Path) -> list[str] | None:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return None


def _has_hidden_part(path: Path) -> bool:
    return any(name.startswith(_HIDDEN) for name in path.parts)
