"""Pooling records that share an author, a thread or a conversation."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from dipmark_vllm.detect.texts import Document, Pool
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.record import Record


def pooled(records: Iterable[Record], field: str) -> Iterator[Record]:
    """One record for each value of `field`. Those that cannot be pooled come first, as errors."""
    groups: dict[str, list[Document]] = {}
    for record in records:
        value = _value(record, field)
        if not isinstance(record.text, Document):
            yield record
        elif value is None or not str(value).strip():
            yield replace(record, text=DipmarkError(f"it has no `{field}` to be grouped by"))
        else:
            groups.setdefault(str(value).strip(), []).append(record.text)
    for name, members in groups.items():
        yield Record(name, Pool(members))


def _value(record: Record, field: str) -> Any:
    """The record's own field, or else a part of where it came from."""
    for name in (field, field.casefold()):
        if name in record.fields:
            return record.fields[name]
    origins = {
        "source": record.source,
        "folder": os.path.dirname(record.source) or ".",
        "conversation": str(replace(record, choice=None, turn=None)),
        "id": record.id,
    }
    return origins.get(field)
