"""Records as JSON, on their way out of the sandbox.

What a file gives is flat and of bounded size, so that it cannot fill the memory of whoever unpacks it.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dipmark_vllm.detect.texts import MAX_LENGTH, TOO_LONG, Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models import Prompt
from dipmark_vllm.reading.record import Part, Record

MOST_WEIGHT = 200_000_000  # of one file's records; about the bytes that they take in memory

_LIST_WEIGHT = 100
_NUMBER_WEIGHT = 30
_LONGEST_ID = 10_000


def packed(records: Iterable[Record], source: str) -> Iterator[list[Any]]:
    weight = 0
    for record in records:
        if fault := _fault(record):
            record = replace(record, text=DipmarkError(fault), id=record.id if _has_fit_id(record) else None)
        row = _row(record)
        weight += _weight(row)
        if weight > MOST_WEIGHT:
            cause = "it holds too much text to be checked at once, so it was not read to its end; split it"
            yield _row(Record(source, DipmarkError(cause)))
            return
        yield row


def unpacked(row: list[Any]) -> Record:
    source, text, line, record_id, choice, turn, part, digests = row
    if isinstance(text, str):
        text = DipmarkError(text)
    else:
        content, prompt, formatting, warnings = text
        prompt = Prompt(*prompt) if isinstance(prompt, list) else prompt
        text = Document(content, prompt, list(map(tuple, formatting)), warnings)
    return Record(source, text, line, record_id, choice, turn, {}, part and Part(*part), tuple(digests))


def _row(record: Record) -> list[Any]:
    text: Any = record.text
    if isinstance(text, Document):
        prompt = [text.prompt.user, text.prompt.system] if isinstance(text.prompt, Prompt) else text.prompt
        text = [text.content, prompt, text.formatting, text.warnings]
    else:
        text = str(text)
    return [
        record.source,
        text,
        record.line,
        record.id,
        record.choice,
        record.turn,
        record.part,
        record.digests,
    ]


def _fault(record: Record) -> str | None:
    if not _has_fit_id(record):
        return f"its id is longer than the limit of {_LONGEST_ID:,} characters"
    if not isinstance(record.text, Document):
        return None
    if len(record.text) > MAX_LENGTH:
        return TOO_LONG
    content = record.text.content
    if isinstance(content, list) and {list, dict} & set(map(type, content)):
        return "its token_ids hold a list or an object, which is not a token"
    return None


def _has_fit_id(record: Record) -> bool:
    return len(json.dumps(record.id)) <= _LONGEST_ID


def _weight(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return _weight(list(value.items()))
    if isinstance(value, list | tuple):
        return _LIST_WEIGHT + sum(map(_weight, value))
    return _NUMBER_WEIGHT
