"""Pooling records that share an author, a thread or a conversation."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dipmark_vllm.detect.texts import Document, Pool
from dipmark_vllm.display import counted
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.parts import in_common
from dipmark_vllm.reading.record import PartKind, Record


def pooled(records: Iterable[Record], field: str) -> Iterator[Record]:
    """For each value of `field`, a pool of the authors' own texts, and then one for each kind of part.

    Records that cannot be pooled come first, as errors.
    """
    own: dict[str, list[Record]] = {}
    parts: dict[str, dict[PartKind, list[Record]]] = defaultdict(lambda: defaultdict(list))
    unread: Counter[str] = Counter()  # by group, or under "" where that is not known
    for record in records:
        value = _value(record, field)
        name = "" if value is None else str(value).strip()
        if not isinstance(record.text, Document):
            unread[name] += 1
            yield record
        elif not name:
            yield replace(record, text=DipmarkError(f"it has no `{field}` to be grouped by"))
        elif record.part:
            own.setdefault(name, [])
            parts[name][record.part.kind].append(replace(record, fields={}))
        else:
            own.setdefault(name, []).append(replace(record, fields={}))

    for name, members in own.items():
        if members:
            first, *rest = _documents(members)
            first = replace(first, warnings=[*first.warnings, *_warnings(unread[name], unread[""])])
            yield Record(name, Pool([first, *rest]), members=members)
        for pieces in parts[name].values():
            part = in_common([piece.part for piece in pieces if piece.part])
            yield Record(name, Pool(_documents(pieces)), part=part, members=pieces)


def _documents(records: list[Record]) -> list[Document]:
    return [record.text for record in records if isinstance(record.text, Document)]


def _warnings(members: int, strays: int) -> Iterator[str]:
    if members:
        yield f"This verdict leaves out {counted(members, 'member')} of the group that could not be read."
    if strays:
        yield f"{counted(strays, 'record')} could not be read, and may belong to this group."


def _value(record: Record, field: str) -> Any:
    """The record's own field, or else a part of where it came from."""
    for name in (field, field.casefold()):
        if name in record.fields:
            return record.fields[name]
    if "." in field:
        return _nested(record.fields, field)
    origins = {
        "source": record.source,
        "folder": os.path.dirname(record.source) or ".",
        "conversation": str(replace(record, choice=None, turn=None, part=None)),
        "id": record.id,
    }
    return origins.get(field)


def _nested(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value
