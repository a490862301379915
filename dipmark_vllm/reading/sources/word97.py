"""Comments, deleted text and hidden text in a .doc file. The names in brackets are those of [MS-DOC].

A character has a position in the text, and an offset in the file. Formatting goes by offsets.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from struct import unpack_from
from typing import NamedTuple

from olefile import OleFileIO

from dipmark_vllm.reading.record import Part
from dipmark_vllm.reading.sources import HIDDEN, Run, Source

# In the file's header [Fib]
_FLAGS, _LENGTHS, _TABLES = 0x0A, 0x4C, 0x9A
_IS_LOCKED, _USES_TABLE_1 = 0x0100, 0x0200
_WORD_97 = 0xC1
_STYLES, _COMMENT_MARKS, _COMMENT_STARTS, _FORMATTING = 1, 4, 5, 12
_TEXT, _COMMENTERS, _REVISERS = 33, 36, 51

# A character's properties [Sprm]
_DELETED, _DELETED_BY, _VANISHES, _STYLE = 0x0800, 0x4863, 0x083C, 0x4A30
_OPERAND_BYTES = (1, 1, 2, 4, 2, 2, None, 3)
_OPPOSITE_OF_STYLE = 0x81

_PAGE_BYTES = 512
_IS_NARROW = 1 << 30
_BLANK = "\x01"  # a picture's anchor, which readers pass over
_PRINTED = re.compile(r"[^\0-\x1f]")
_FIELD_CODE = re.compile(r"\x13[^\x13-\x15]*")
_CONTROLS = {**dict.fromkeys(range(32)), **dict.fromkeys(b"\r\x07\x0b\x0c", "\n"), 9: "\t", 30: "-"}


class _Span(NamedTuple):
    position: int
    start: int  # in the file
    end: int
    width: int  # bytes a character

    @property
    def encoding(self) -> str:
        return "cp1252" if self.width == 1 else "utf-16-le"


def is_locked(file: OleFileIO) -> bool:
    return bool(unpack_from("<H", file.openstream("WordDocument").read(), _FLAGS)[0] & _IS_LOCKED)


def take_parts(file: OleFileIO, source: Source) -> None:
    """Their characters are blanked in place, so that every offset still holds."""
    word = _WordFile(file)
    blanked = bytearray(word.main)
    runs: list[Run] = []
    for part, span in word.labelled_spans():
        text = word.main[span.start : span.end].decode(span.encoding, "replace")
        runs.append((part, text))
        if part:
            blank = _PRINTED.sub(_BLANK, text).ljust((span.end - span.start) // span.width, _BLANK)
            blanked[span.start : span.end] = blank.encode(span.encoding)
    source.label_runs((part, _shown(text)) for part, text in runs)
    source.prose = _shown("".join(text for part, text in runs if not part))
    if blanked != word.main:
        file.write_stream("WordDocument", bytes(blanked))


def _shown(text: str) -> str:
    return _FIELD_CODE.sub("", text).translate(_CONTROLS)


class _WordFile:
    def __init__(self, file: OleFileIO) -> None:
        self.main: bytes = file.openstream("WordDocument").read()
        version, flags = unpack_from("<2xH6xH", self.main)
        if version < _WORD_97:
            raise ValueError("older than Word 97")
        self._tables: bytes = file.openstream("1Table" if flags & _USES_TABLE_1 else "0Table").read()
        self._revisers = _names(self._table(_REVISERS)[6:])
        self._hidden_styles = set(self._find_hidden_styles())

    def labelled_spans(self) -> Iterator[tuple[Part | None, _Span]]:
        """The whole text in order, cut wherever its part may change."""
        offsets, formatted = zip((0, None), *self._formatted_parts(), strict=True)
        positions, commented = zip((0, None), *self._comments(), strict=True)
        for span in self._spans():
            start = span.start
            while start < span.end:
                position = span.position + (start - span.start) // span.width
                next_format, next_comment = bisect_right(offsets, start), bisect_right(positions, position)
                ends = [span.end, *offsets[next_format : next_format + 1]]
                ends += (start + (each - position) * span.width for each in positions[next_comment:][:1])
                if min(ends) <= start:
                    raise ValueError("a table is out of order")
                part = commented[next_comment - 1] or formatted[next_format - 1]
                yield part, _Span(position, start, min(ends), span.width)
                start = min(ends)

    def _table(self, number: int) -> bytes:
        start, length = unpack_from("<II", self.main, _TABLES + 8 * number)
        return self._tables[start : start + length]

    def _spans(self) -> Iterator[_Span]:
        """[Clx]"""
        table = self._table(_TEXT)
        if table[0] != 2:
            raise ValueError("a fast save keeps some formatting elsewhere")
        positions, entries = _indexed(table[5:], 8)
        for (first, last), entry in zip(pairwise(positions), entries, strict=True):
            (offset,) = unpack_from("<2xI", entry)
            start, width = ((offset - _IS_NARROW) // 2, 1) if offset & _IS_NARROW else (offset, 2)
            yield _Span(first, start, min(start + (last - first) * width, len(self.main)), width)

    def _formatted_parts(self) -> Iterator[tuple[int, Part | None]]:
        """The offset at which each run starts [PlcBteChpx, ChpxFkp]."""
        for entry in _indexed(self._table(_FORMATTING), 4)[1]:
            start = int.from_bytes(entry, "little") * _PAGE_BYTES
            page = self.main[start : start + _PAGE_BYTES]
            offsets, places = _indexed(page[: 5 * page[-1] + 4], 1)
            for offset, (half,) in zip(offsets, places, strict=False):
                listed = page[2 * half + 1 :][: page[2 * half]] if half else b""
                yield offset, self._part_of(_properties(listed))

    def _part_of(self, properties: dict[int, int]) -> Part | None:
        if properties.get(_DELETED, 0) & 1:
            return Part("deleted text", self._revisers.get(properties.get(_DELETED_BY, -1)))
        by_style = properties.get(_STYLE) in self._hidden_styles
        is_hidden = {0: False, 1: True, _OPPOSITE_OF_STYLE: not by_style}.get(
            properties.get(_VANISHES, -1), by_style
        )
        return HIDDEN if is_hidden else None

    def _comments(self) -> Iterator[tuple[int, Part | None]]:
        """The position at which each starts. They follow the body, the footnotes and the headers."""
        body, footnotes, headers, _, length = unpack_from("<5I", self.main, _LENGTHS)
        if not length:
            return
        first = body + footnotes + headers
        names = _names(self._table(_COMMENTERS))
        starts, _ = _indexed(self._table(_COMMENT_STARTS), 0)
        for start, mark in zip(starts, _indexed(self._table(_COMMENT_MARKS), 30)[1], strict=False):
            yield first + start, Part("comment", names.get(unpack_from("<20xH", mark)[0]))
        yield first + length, None

    def _find_hidden_styles(self) -> Iterator[int]:
        """Of the styles for characters [STSH]."""
        table = self._table(_STYLES)
        header_bytes, count, base_bytes = unpack_from("<3H", table)
        place = 2 + header_bytes
        for number in range(count):
            (length,) = unpack_from("<H", table, place)
            style = table[place + 2 : place + 2 + length]
            place += 2 + length + length % 2
            if style and style[2] & 0xF == 2:
                after_name = base_bytes + 4 + 2 * unpack_from("<H", style, base_bytes)[0]
                if _properties(style[after_name + 2 :]).get(_VANISHES, 0) & 1:
                    yield number


def _indexed(table: bytes, entry_bytes: int) -> tuple[tuple[int, ...], list[bytes]]:
    """Bounds, and an entry between each two [Plc]."""
    count = (len(table) - 4) // (4 + entry_bytes)
    entries = table[4 * (count + 1) :]
    return unpack_from(f"<{count + 1}I", table), [
        entries[number * entry_bytes : (number + 1) * entry_bytes] for number in range(count)
    ]


def _properties(listed: bytes) -> dict[int, int]:
    properties = {}
    while len(listed) > 2:
        (name,) = unpack_from("<H", listed)
        length = _OPERAND_BYTES[name >> 13] or listed[2] + 1
        properties[name] = int.from_bytes(listed[2 : 2 + length], "little")
        listed = listed[2 + length :]
    return properties


def _names(table: bytes) -> dict[int, str]:
    names: dict[int, str] = {}
    place = 0
    while place + 2 <= len(table):
        end = place + 2 + 2 * unpack_from("<H", table, place)[0]
        names[len(names)] = table[place + 2 : end].decode("utf-16-le", "replace")
        place = end
    return names
