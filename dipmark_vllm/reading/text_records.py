"""The records in decoded text: JSON, lines of JSON, a saved stream, or else prose."""

from collections.abc import Iterator
from itertools import chain
from typing import TextIO

from dipmark_vllm.detect.texts import MAX_LENGTH, Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.decoding import decoded, refuse_secrets
from dipmark_vllm.reading.json_records import JsonRecords
from dipmark_vllm.reading.kinds import Kind, document_suffix
from dipmark_vllm.reading.record import MAX_FILE_BYTES, FieldNames, Record, limited

_LEADING_LINES = 4  # among which a file without a known suffix may show that it holds records


def text_records(stream: TextIO, source: str, kind: Kind, names: FieldNames) -> Iterator[Record]:
    records = JsonRecords(source, names)
    head: list[str] = []
    if kind in ("auto", "json"):  # records that were taken for prose would give a wrong verdict
        head = _leading_lines(stream)
        is_one_a_line = bool(head) and head[-1].lstrip().startswith("{") and records.holds_records(head[-1])
        if is_one_a_line and (kind == "auto" or _has_more(stream, head)):
            kind = "jsonl"
    if kind in ("jsonl", "stream"):
        yield from _line_records(chain(head, _lines(stream)), records, source, kind == "stream")
    else:
        text = "".join(head) + stream.read((MAX_FILE_BYTES if kind == "json" else MAX_LENGTH) + 1)
        yield from _whole_text_records(limited(text), records, source, kind)
    yield from records.finish()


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
            yield from records.parse(decoded(limited(line)), number)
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
