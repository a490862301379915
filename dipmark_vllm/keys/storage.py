"""Writes that a kill, a full disk or a second writer cannot leave half done."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.files import PRIVATE, replacing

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


def store(path: Path, text: str, mode: int = PRIVATE) -> None:
    """Call it inside `locked`. Its draft has one name, so that kills do not pile up copies of secrets."""
    Path(os.path.realpath(path)).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, mode) as draft:
        draft.write(text.encode())
        if mode == PRIVATE and path.exists() and path.stat().st_size:
            share_like(path, Path(draft.name))


def share_like(model: Path, path: Path) -> None:
    """Let the owner and the group that can read `model` read `path`, but never everyone."""
    wanted, current = model.stat(), path.stat()
    with suppress(PermissionError):
        if wanted.st_gid != current.st_gid:
            os.chown(path, -1, wanted.st_gid)
        path.chmod(stat.S_IMODE(wanted.st_mode) & 0o660)  # not reached if the group would be another one
        if wanted.st_uid != current.st_uid:
            os.chown(path, wanted.st_uid, -1)
