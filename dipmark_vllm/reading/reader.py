"""A file, standard input or an upload, as a stream of records."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.containers import Nesting
from dipmark_vllm.reading.decoding import OTHER_ENCODING
from dipmark_vllm.reading.kinds import HEAD_BYTES, Kind, kind_of
from dipmark_vllm.reading.record import MAX_FILE_BYTES, ReadingOptions, Record, limited
from dipmark_vllm.reading.tables import csv_records
from dipmark_vllm.reading.text_records import text_records

STDIN = "-"

_WHOLE_FILE_KINDS = ("html", "email", "mailbox", "zip", "document")


class Reader(ReadingOptions):
    def read(self, path: Path) -> Iterator[Record]:
        source = str(path)
        try:
            with nullcontext(sys.stdin.buffer) if source == STDIN else path.open("rb") as file:
                yield from self.read_stream(file, source)
        except OSError as error:
            yield Record(source, DipmarkError(f"cannot read it: {error.strerror}"))

    def read_bytes(self, data: bytes, source: str) -> Iterator[Record]:
        return self.read_stream(io.BytesIO(data), source)

    def read_stream(
        self,
        file: Any,
        source: str,
        kind: Kind | None = None,
        nesting: Nesting | None = None,
        encoding: str | None = None,
    ) -> Iterator[Record]:
        """A file that is inside another comes with that one's `nesting`, and perhaps its kind or encoding."""
        is_empty = True
        try:
            for record in self._records(file, source, kind, nesting, encoding or self.encoding):
                is_empty = False
                yield record
            if is_empty:
                raise DipmarkError("it is empty, or has no records")
        except DipmarkError as error:
            yield Record(source, error)
        except MemoryError:
            yield Record(source, DipmarkError("it needs too much memory to be read; split it"))
        except UnicodeError:
            yield Record(source, DipmarkError(OTHER_ENCODING))
        except LookupError as error:
            yield Record(source, DipmarkError(f"cannot decode it: {error}"))

    def _records(
        self, file: Any, source: str, kind: Kind | None, nesting: Nesting | None, encoding: str | None
    ) -> Iterator[Record]:
        head = file.read(HEAD_BYTES)
        encoding = encoding or json.detect_encoding(head)
        kind = kind or self._kind(head, source)
        if kind in _WHOLE_FILE_KINDS:
            from dipmark_vllm.reading.whole_files import WholeFile

            data = limited(head + file.read(MAX_FILE_BYTES + 1))
            yield from WholeFile(self.read_stream, self.names, source, nesting).records(data, kind, encoding)
            return
        stream = io.TextIOWrapper(io.BufferedReader(_Rewound(head, file)), encoding, "surrogateescape", "")
        if kind == "csv":
            yield from csv_records(
                iter(lambda: limited(stream.readline(MAX_FILE_BYTES + 1)), ""), source, self.names
            )
        else:
            yield from text_records(stream, source, kind, self.names)

    def _kind(self, head: bytes, source: str) -> Kind:
        if self.format == "auto":
            return kind_of(head, source)
        if self.format == "docx" or self.format == "pdf":
            return "document"
        return self.format


class _Rewound(io.RawIOBase):
    """`file` from its start again, after its `head` was read. A pipe cannot seek."""

    def __init__(self, head: bytes, file: Any) -> None:
        self._head = io.BytesIO(head)
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._file.readinto1(buffer)
