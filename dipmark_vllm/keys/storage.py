"""Writes that a kill, a full disk or a second writer cannot leave half done."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dipmark_vllm.errors import ConfigError

PRIVATE = 0o600
LOCK_WAIT_SECONDS = 120


@contextmanager
def locked(config: Path) -> Iterator[None]:
    """Be the only writer of `config`, under whichever name it is reached."""
    try:
        with FileLock(f"{os.path.realpath(config)}.lock", timeout=LOCK_WAIT_SECONDS):
            yield
    except Timeout:
        raise ConfigError(f"Another command is still changing {config}. Try again.") from None
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename or config}: {error.strerror}") from None


def write_atomically(path: Path, text: str, mode: int = PRIVATE) -> None:
    """Readers see the old contents or the new. A link stays a link. Call it inside `locked`."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.new")  # one name, so that kills do not pile up copies of secrets
    draft.unlink(missing_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if mode == PRIVATE and path.exists() and path.stat().st_size:
            share_like(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def share_like(model: Path, path: Path) -> None:
    """Let the owner and the group that can read `model` read `path`, but never everyone."""
    wanted, current = model.stat(), path.stat()
    with suppress(PermissionError):
        if wanted.st_gid != current.st_gid:
            os.chown(path, -1, wanted.st_gid)
        path.chmod(stat.S_IMODE(wanted.st_mode) & 0o660)  # not reached if the group would be another one
        if wanted.st_uid != current.st_uid:
            os.chown(path, wanted.st_uid, -1)
