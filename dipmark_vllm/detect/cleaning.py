"""Undoing what saving a text does to it. Every text gets these steps, which make its first reading."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise

from dipmark_vllm.detect.rewriting import Edit, Step

_LINE_END = re.compile("\r\n?")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060-\u2064\ufeff\ud800-\udfff]")
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a]")
_NOT_ASCII = re.compile("[\x00-\x7f]?[^\x00-\x7f]+")  # composition never reaches across such a run
_MANY_MARKS = re.compile(r"[^\w\s]{32}")  # or symbols; no writing has so many accents on a letter


def replacing(pattern: re.Pattern[str], text: str, replacement: str) -> Iterable[Edit]:
    return ((*match.span(), replacement) for match in pattern.finditer(text))


def composed(text: str) -> str:
    """Unicode's NFC. Python sorts a run of accents in quadratic time, so a long run goes in pieces."""
    cuts = [0, *(run.end() for run in _MANY_MARKS.finditer(text)), len(text)]
    return "".join(unicodedata.normalize("NFC", text[start:end]) for start, end in pairwise(cuts))


def _line_ends(text: str) -> Iterable[Edit]:
    return replacing(_LINE_END, text, "\n") if "\r" in text else ()


def _invisible(text: str) -> Iterable[Edit]:
    if text.isascii():
        return ()
    return ((*match.span(), "") for match in _INVISIBLE.finditer(text) if not _is_spelling(text, match))


def _is_spelling(text: str, match: re.Match[str]) -> bool:
    """Joiners are part of spelling from the Arabic block upwards: in Persian, Hindi and emoji."""
    before = text[match.start() - 1 : match.start()]
    return match[0] in "\u200c\u200d" and before >= "\u0600" and not _INVISIBLE.match(before)


def _odd_spaces(text: str) -> Iterable[Edit]:
    return () if text.isascii() else replacing(_ODD_SPACE, text, " ")


def _accents(text: str) -> Iterable[Edit]:
    if unicodedata.is_normalized("NFC", text):
        return ()
    return ((*match.span(), composed(match[0])) for match in _NOT_ASCII.finditer(text))


def margins(text: str) -> Iterable[Edit]:
    edits = []
    end = len(text.rstrip())
    first_word = min(len(text) - len(text.lstrip()), end)
    # The first line keeps its indent: a completion's first token usually begins with a space.
    if first_line := text.rfind("\n", 0, first_word) + 1:
        edits.append((0, first_line, ""))
    if end < len(text):
        edits.append((end, len(text), ""))
    return edits


CLEANING: tuple[Step, ...] = (_line_ends, _invisible, _odd_spaces, _accents, margins)
