"""A file, standard input or an upload, as a stream of records."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TextIO

from dipmark_vllm.detect.texts import MAX_LENGTH, Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.decoding import decoded, refuse_secrets
from dipmark_vllm.reading.json_records import JsonRecords
from dipmark_vllm.reading.kinds import HEAD_BYTES, Kind, document_suffix, kind_of
from dipmark_vllm.reading.record import MAX_FILE_BYTES, TOO_LARGE, FieldNames, Record
from dipmark_vllm.reading.tables import csv_records

STDIN = "-"

Format = Literal["auto", "text", "jsonl", "json", "csv", "docx", "pdf", "html"]

_WHOLE_FILE_KINDS = ("html", "email", "zip", "document")
_LEADING_LINES = 4  # among which a file without a known suffix may show that it holds records


@dataclass(frozen=True)
class Reader:
    format: Format = "auto"
    names: FieldNames = field(default_factory=FieldNames)
    encoding: str | None = None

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
        self, file: Any, source: str, kind: Kind | None = None, nesting: Any = None
    ) -> Iterator[Record]:
        """A file that is inside another comes with that one's `nesting`, and perhaps its `kind`."""
        is_empty = True
        try:
            for record in self._records(file, source, kind, nesting):
                is_empty = False
                yield record
            if is_empty:
                raise DipmarkError("it is empty, or has no records")
        except DipmarkError as error:
            yield Record(source, error)
        except (UnicodeError, LookupError) as error:
            yield Record(source, DipmarkError(f"cannot decode it: {error}"))

    def _records(self, file: Any, source: str, kind: Kind | None, nesting: Any) -> Iterator[Record]:
        head = file.read(HEAD_BYTES)
        encoding = "utf-8" if kind else self.encoding or json.detect_encoding(head)
        kind = kind or self._kind(head, source)
        if kind in _WHOLE_FILE_KINDS:
            from dipmark_vllm.reading.whole_files import WholeFile

            data = _limited(head + file.read(MAX_FILE_BYTES + 1))
            yield from WholeFile(self.read_stream, self.names, source, nesting).records(data, kind, encoding)
            return
        stream = io.TextIOWrapper(io.BufferedReader(_Rewound(head, file)), encoding, "surrogateescape", "")
        if kind == "csv":
            yield from csv_records(
                iter(lambda: _limited(stream.readline(MAX_FILE_BYTES + 1)), ""), source, self.names
            )
        else:
            yield from self._text_records(stream, source, kind)

    def _kind(self, head: bytes, source: str) -> Kind:
        if self.format == "auto":
            return kind_of(head, source)
        if self.format == "docx" or self.format == "pdf":
            return "document"
        return self.format

    def _text_records(self, stream: TextIO, source: str, kind: Kind) -> Iterator[Record]:
        records = JsonRecords(source, self.names)
        head: list[str] = []
        if kind in ("auto", "json"):  # records that were taken for prose would give a wrong verdict
            head = _leading_lines(stream)
            is_one_a_line = (
                bool(head) and head[-1].lstrip().startswith("{") and records.holds_records(head[-1])
            )
            if is_one_a_line and (kind == "auto" or _has_more(stream, head)):
                kind = "jsonl"
        if kind in ("jsonl", "stream"):
            yield from _line_records(chain(head, _lines(stream)), records, source, kind == "stream")
        else:
            text = "".join(head) + stream.read((MAX_FILE_BYTES if kind == "json" else MAX_LENGTH) + 1)
            yield from _whole_text_records(_limited(text), records, source, kind)
        yield from records.finish()


class _Rewound(io.RawIOBase):
    """`file` from its start again, after its `head` was read. A pipe cannot seek."""

    def __init__(self, head: bytes, file: Any) -> None:
        self._head = io.BytesIO(head)
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._file.readinto1(buffer)


def _leading_lines(stream: TextIO) -> list[str]:
    """Up to the first that is not blank."""
    lines: list[str] = []
    while len(lines) < _LEADING_LINES and (line := stream.readline(MAX_FILE_BYTES + 1)):
        lines.append(line)
        if not line.isspace():
            break
    return lines


def _has_more(stream: TextIO, head: list[str]) -> bool:
    """Whether a line of text follows, which then joins `head`."""
    head += _leading_lines(stream)
    return sum(not line.isspace() for line in head) > 1


def _lines(stream: TextIO) -> Iterator[str]:
    """A line over the limit is cut there, and the rest of it is dropped."""
    while line := stream.readline(MAX_FILE_BYTES + 1):
        yield line
        is_cut = len(line) > MAX_FILE_BYTES
        while is_cut and line and not line.endswith(("\n", "\r")):
            line = stream.readline(1 << 20)


def _line_records(
    lines: Iterator[str], records: JsonRecords, source: str, are_events: bool
) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if are_events:
            line = line.removeprefix("data:") if line.startswith("data:") and "{" in line else ""
        if not line or line.isspace():
            continue
        try:
            yield from records.parse(decoded(_limited(line)), number)
        except DipmarkError as error:
            yield Record(source, error, number)


def _whole_text_records(text: str, records: JsonRecords, source: str, kind: Kind) -> Iterator[Record]:
    try:
        decoded(text)
    except DipmarkError:
        if kind == "auto" and document_suffix(source):
            raise DipmarkError("it is damaged: it does not begin as a file with its suffix does") from None
        raise
    if not text.strip():
        return
    if kind == "json" or (kind == "auto" and records.holds_records(text)):
        yield from records.parse(text, None)
    else:
        refuse_secrets(text)
        yield Record(source, Document(text))


def _limited(data: Any) -> Any:
    if len(data) > MAX_FILE_BYTES:
        raise DipmarkError(TOO_LARGE)
    return data
