"""Comments, deleted text and hidden text in RTF."""

import codecs
import re
from collections import defaultdict
from contextlib import suppress
from copy import copy
from dataclasses import dataclass

from dipmark_vllm.reading.record import Part
from dipmark_vllm.reading.sources import HIDDEN, UNREAD_OBJECT, Source

_TOKEN = re.compile(
    r"\\(?P<word>[a-zA-Z]{1,32})(?P<number>-?\d{1,10})? ?|(?P<bytes>(?:\\'[0-9a-fA-F]{2})+)|"
    r"\\(?P<symbol>.)|(?P<brace>[{}])|(?P<text>[^\\{}]+)",
    re.DOTALL,
)
_CHARACTERS = {
    **dict.fromkeys(["par", "line", "cell", "row", "sect", "page", "\n", "\r"], "\n"),
    **{"tab": "\t", "emdash": "—", "endash": "–", "bullet": "•", "~": "\xa0", "_": "-"},
    **{"lquote": "‘", "rquote": "’", "ldblquote": "“", "rdblquote": "”", "\\": "\\", "{": "{", "}": "}"},
}
# Where a group's text goes. A group that starts with \* and is none of these holds no prose.
_DESTINATIONS = {
    **dict.fromkeys(["fonttbl", "colortbl", "stylesheet", "info", "pict", "fldinst", "objdata"], "nowhere"),
    **dict.fromkeys(["listtext", "pntext", "sp", "xe", "tc"], "nowhere"),
    **dict.fromkeys(["shpinst", "do", "ud"], "body"),
    **{name: name for name in ["annotation", "atnauthor", "revtbl", "footnote"]},
}
_CODE_PAGES = {128: 932, 129: 949, 134: 936, 136: 950, 161: 1253, 162: 1254, 163: 1258, 177: 1255}
_CODE_PAGES |= {178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250, 77: 10000}


@dataclass(slots=True)
class _Group:
    destination: str = "body"
    is_deleted: bool = False
    is_hidden: bool = False
    reviser: int = -1
    font: int = 0
    fallback_length: int = 1  # characters that follow a Unicode character, for readers that know none


def rtf_source(data: bytes) -> Source:
    reader = _Reader()
    kept = reader.read(data.decode("latin-1"))
    source = Source(kept.encode("latin-1"), _paired(reader.texts["body"]))
    source.label_runs((part, _paired(texts)) for part, texts in reader.runs)
    source.notes = list(filter(None, map(str.strip, _paired(reader.texts["footnote"]).splitlines())))
    if b"\\objdata" in data:
        source.warnings.append(UNREAD_OBJECT)
    return source


class _Reader:
    def __init__(self) -> None:
        self.runs: list[tuple[Part | None, list[str]]] = []
        self.texts: dict[str, list[str]] = defaultdict(list)  # the author's own and the names, by destination
        self._groups = [_Group()]
        self._encodings = {-1: "cp1252"}  # by font, and the document's
        self._revisers: list[str] = []
        self._is_starred = False
        self._to_skip = 0

    def read(self, rtf: str) -> str:
        """Returns it without the parts' text, and without the footnotes, which the library may pass over."""
        kept = []
        place = 0
        while token := _TOKEN.search(rtf, place):
            start, place = token.span()
            if token["word"] == "bin":
                place += max(int(token["number"] or 0), 0)
            text = self._text_of(token)
            is_structure = text == "\n" and self._groups[-1].destination != "footnote"
            if text is None or self._place(text) or is_structure:
                kept.append(rtf[start:place])
            else:
                kept.append("{}")  # it ends the control word before it, as the text did
        return "".join(kept)

    def _text_of(self, token: re.Match[str]) -> str | None:
        group = self._groups[-1]
        name = token["word"] or token["symbol"]
        if name == "u":
            self._to_skip = group.fallback_length
            return chr(int(token["number"] or 0) % 0x10000)
        if name in _CHARACTERS:
            return _CHARACTERS[name]
        if name or token["brace"]:
            self._obey(name or token["brace"], int(token["number"] or 1), is_brace=not name)
            return None
        if group.destination == "nowhere":
            return None
        if token["bytes"]:
            data = bytes.fromhex(token["bytes"].replace("\\'", ""))
        else:
            data = token["text"].encode("latin-1").translate(None, b"\r\n")
        skipped = min(self._to_skip, len(data))
        self._to_skip -= skipped
        return data[skipped:].decode(self._encodings.get(group.font, self._encodings[-1]), "replace")

    def _obey(self, name: str, number: int, is_brace: bool) -> None:
        group = self._groups[-1]
        was_starred, self._is_starred = self._is_starred, name == "*"
        if is_brace:
            self._to_skip = 0
            if name == "{":
                self._groups.append(copy(group))
            elif len(self._groups) > 1:
                self._groups.pop()
        elif name in _DESTINATIONS or was_starred:
            destination = _DESTINATIONS.get(name, "nowhere")
            group.destination = group.destination if destination == "body" else destination
            if name == "footnote":
                self.texts[group.destination].append("\n")
            elif name == "atnauthor":
                self.texts[name].clear()
        elif name == "plain":
            group.is_deleted = group.is_hidden = False
        elif name == "deleted":
            group.is_deleted = bool(number)
        elif name == "v":
            group.is_hidden = bool(number)
        elif name == "revauthdel":
            group.reviser = number
        elif name == "uc":
            group.fallback_length = number
        elif name == "f":
            group.font = number
        elif name == "ansicpg":
            self._set_encoding(-1, number)
        elif name == "fcharset" and number in _CODE_PAGES:
            self._set_encoding(group.font, _CODE_PAGES[number])

    def _set_encoding(self, font: int, code_page: int) -> None:
        with suppress(LookupError):
            self._encodings[font] = codecs.lookup(
                "mac-roman" if code_page == 10000 else f"cp{code_page}"
            ).name

    def _place(self, text: str) -> bool:
        """Whether the library is to see it."""
        destination = self._groups[-1].destination
        part = self._part()
        if text and destination != "nowhere":
            if not self.runs or self.runs[-1][0] != part:
                self.runs.append((part, []))
            (self.runs[-1][1] if part else self.texts[destination]).append(text)
        return not part and destination != "footnote"

    def _part(self) -> Part | None:
        group = self._groups[-1]
        if group.destination == "annotation":
            return Part("comment", _paired(self.texts["atnauthor"]).strip() or None)
        if group.destination not in ("body", "footnote"):
            return None
        if group.is_deleted:
            self._revisers = self._revisers or _paired(self.texts["revtbl"]).split(";")
            is_known = 0 <= group.reviser < len(self._revisers)
            return Part("deleted text", self._revisers[group.reviser].strip() or None if is_known else None)
        return HIDDEN if group.is_hidden else None


def _paired(texts: list[str]) -> str:
    """RTF writes a character beyond U+FFFF as two halves."""
    return "".join(texts).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
