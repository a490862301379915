"""Appending to the audit log. It holds no text and no secret."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple

from dipmark_vllm.errors import DipmarkError

Traffic = Literal["client", "probe", "server"]  # the last is the scoring of the server's own detector

_LINE_START = b'{"time":'
_HEAD_BYTES = 1 << 16
_MODE = 0o640  # its evidence would serve as a detector
_to_json = json.JSONEncoder(separators=(",", ":")).encode  # `json.dumps` would make an encoder for each line


class AuditRecord(NamedTuple):
    """One reply, or one refusal."""

    time: str
    request_id: str | None
    choice: int
    tenant: str | None
    model: str
    outcome: str
    reason: str
    key_id: str | None
    tokens: int
    log10_p: float | None  # by count, of the generated ids, under `key_id` alone
    detected: bool
    traffic: Traffic = "client"
    fingerprints: str | None = None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class AuditLog:
    """The file is opened anew for each write, so it can be rotated at any time.

    Each write is one append of whole lines, so several processes can share it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with open(self._open(), "rb", buffering=0) as file:
                start = file.read(_HEAD_BYTES) if path.is_file() else b""
        except OSError as error:
            raise DipmarkError(f"Cannot write the audit log {path}: {error.strerror}") from None
        if not _starts_a_log(start):
            raise DipmarkError(
                f"{path} is not an audit log, and appending to it would spoil it. Name another."
            )

    def append(self, records: Sequence[AuditRecord]) -> tuple[int, str]:
        """Returns how many of the records were lost, and why."""
        lines = "".join(_to_json(record._asdict()) + "\n" for record in records).encode()
        try:
            descriptor = self._open()
            try:
                # A full disk can leave half a line, which must not swallow the next record.
                lead = b"" if _ends_a_line(descriptor) else b"\n"
                written = os.write(descriptor, lead + lines) - len(lead)
            finally:
                os.close(descriptor)
        except OSError as error:
            return len(records), str(error)
        return lines.count(b"\n", max(written, 0)), "the write was cut short"

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, _MODE)


def _starts_a_log(head: bytes) -> bool:
    """A full disk can cut the first writes at any byte, and a crash can leave zeros in their place."""
    for line in head.replace(b"\0", b"").split(b"\n"):
        if not _LINE_START.startswith(line):
            return line.startswith(_LINE_START)
    return True


def _ends_a_line(descriptor: int) -> bool:
    size = os.fstat(descriptor).st_size
    return size == 0 or os.pread(descriptor, 1, size - 1) in (b"\n", b"")
