"""The records in decoded text: JSON, lines of JSON, a saved stream, or else prose.

The text decides which it is. A suffix only says what a broken file was meant to be.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TextIO

from dipmark_vllm.detect.texts import MAX_LENGTH, Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.calendars import calendar_text
from dipmark_vllm.reading.decoding import decoded, refuse_secrets
from dipmark_vllm.reading.json_records import InvalidJson, JsonRecords, parsed
from dipmark_vllm.reading.json_strings import as_written, turns_in
from dipmark_vllm.reading.kinds import Kind, document_suffix
from dipmark_vllm.reading.quotations import with_quotations
from dipmark_vllm.reading.record import DAMAGED, MAX_FILE_BYTES, FieldNames, Record, limited
from dipmark_vllm.reading.replies import Contents, contents_of

_BLANK_LINES = 4  # that may stand before or between the first lines of JSON
_JSON_START = re.compile(r'\A\s*+(?:\{\s*+["}]|\[\s*+[\[{"\]])')


def text_records(stream: TextIO, source: str, kind: Kind, names: FieldNames) -> Iterator[Record]:
    records = JsonRecords(source, names)
    head = [] if kind == "text" else _to_next_line(stream) + _to_next_line(stream)
    if kind == "stream" or _is_one_value_a_line(head, kind, records):
        if _has_a_chats_heading(head):
            head[0] = "\n"
        yield from _line_records(chain(head, _lines(stream)), records, source, kind == "stream")
    else:
        text = "".join(head)
        may_be_json = kind != "text" and _JSON_START.match(text) is not None
        text = limited(text + stream.read((MAX_FILE_BYTES if may_be_json else MAX_LENGTH) + 1))
        yield from _whole_text_records(text, records, source, kind)
    yield from records.finish()


def _to_next_line(stream: TextIO) -> list[str]:
    """The lines up to the first that is not blank."""
    lines: list[str] = []
    while len(lines) < _BLANK_LINES and (line := next(_lines(stream), "")):
        lines.append(line)
        if not line.isspace():
            break
    return lines


def _is_one_value_a_line(head: list[str], kind: Kind, records: JsonRecords) -> bool:
    """`head` holds the first two lines that are not blank. One broken line must not decide it."""
    lines = [line for line in head if not line.isspace()]
    values = list(map(_unindented_json, lines))
    if kind == "jsonl":
        return any(value is not None for value in values)
    if len(lines) < 2 or values[0] is None:
        return False
    return values[1] is not None or records.is_known(values[0])


def _has_a_chats_heading(head: list[str]) -> bool:
    """A line with no prose, above a chat's first question, describes the chat and is no record."""
    if len(head) != 2:
        return False
    first, second = map(_unindented_json, head)
    if not isinstance(first, dict) or not isinstance(second, dict) or "type" not in first:
        return False
    with suppress(RecursionError):
        is_one_question = [turn.role for turn in turns_in(second)] in ([None, "user"], [None, "system"])
        return is_one_question and contents_of(first) == Contents() and "token_ids" not in first
    return False


def _unindented_json(line: str) -> Any:
    """None where the line is not a whole object or list. An indented one is inside a larger value."""
    try:
        return parsed(line) if line.startswith(("{", "[")) else None
    except DipmarkError:
        return None


def _lines(stream: TextIO) -> Iterator[str]:
    """A line over the limit is cut there, and the rest of it is dropped."""
    while line := stream.readline(MAX_FILE_BYTES + 1):
        rest = line if len(line) > MAX_FILE_BYTES else ""
        while rest and not rest.endswith(("\n", "\r")):
            rest = stream.readline(1 << 20)
        yield line


def _line_records(
    lines: Iterator[str], records: JsonRecords, source: str, are_events: bool
) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if are_events:
            line = line.removeprefix("data:") if line.startswith("data:") and "{" in line else ""
        if not line or line.isspace():
            continue
        try:
            yield from records.of_line(parsed(decoded(limited(line))), number)
        except DipmarkError as error:
            yield Record(source, error, number)


def _whole_text_records(text: str, records: JsonRecords, source: str, kind: Kind) -> Iterator[Record]:
    try:
        decoded(text)
    except DipmarkError:
        if kind == "auto" and document_suffix(source):
            raise DipmarkError(DAMAGED) from None
        raise
    if not text.strip():
        return
    if kind != "text" and _JSON_START.match(text):
        try:
            value = parsed(text)
        except InvalidJson:
            # Taken for prose, a cut export would give one verdict for all who wrote in it.
            if kind in ("json", "jsonl"):
                raise
        else:
            yield from records.of_file(value, text)
            return
    refuse_secrets(text)
    if kind == "calendar":
        text = calendar_text(text)
    yield from with_quotations(Record(source, as_written(text) if kind != "text" else Document(text)))
