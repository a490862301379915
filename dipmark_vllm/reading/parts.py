"""The parts of a file that are not its author's own text. Each gets a result, and none is left out.

A reader labels what it finds, and `with_parts` makes records of it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.detect.texts import MEMBER_GAP, Document
from dipmark_vllm.reading.record import Part, PartKind, Record

Piece = tuple[Part, Document]

_ENOUGH_ALONE = 500  # characters; a smaller part could hide a mark by being too short to show it
_TOO_SMALL_TO_SCORE = 16  # characters, which are about one texture key and one token


def with_parts(record: Record, pieces: Iterable[Piece]) -> Iterator[Record]:
    """`record`, which holds the author's text, and then one record for each part, under the same label."""
    yield record
    yield from part_records(record, pieces)


def part_records(label: Record, pieces: Iterable[Piece]) -> Iterator[Record]:
    """The pieces of one part are checked together, and so are all small parts of one kind."""
    by_part: dict[Part, list[Document]] = defaultdict(list)
    for part, document in pieces:
        by_part[part].append(document)

    small: dict[PartKind, dict[Part, list[Document]]] = defaultdict(dict)
    for part, documents in by_part.items():
        if sum(map(len, documents)) >= _ENOUGH_ALONE:
            yield replace(label, text=joined(documents), part=part)
        else:
            small[part.kind][part] = documents

    for parts in small.values():
        pooled = joined([document for documents in parts.values() for document in documents])
        if len(pooled) > _TOO_SMALL_TO_SCORE:
            yield replace(label, text=pooled, part=in_common(list(parts)))


def in_common(parts: Sequence[Part]) -> Part:
    """A pool of several people's words names none of them."""
    first = parts[0]
    has_one_author = all(part.author == first.author for part in parts)
    has_one_place = all(part.place == first.place for part in parts)
    return Part(first.kind, first.author if has_one_author else None, first.place if has_one_place else None)


def joined(documents: Sequence[Document]) -> Document:
    formatting: list[Edit] = []
    offset = 0
    for document in documents:
        formatting += ((offset + start, offset + end, new) for start, end, new in document.formatting)
        offset += len(document) + len(MEMBER_GAP)
    text = MEMBER_GAP.join(str(document.content) for document in documents)
    warnings = dict.fromkeys(warning for document in documents for warning in document.warnings)
    return Document(text, documents[0].prompt, formatting, list(warnings))
