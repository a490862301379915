"""Undoing what saving and typesetting do to a text, and mapping offsets back. No step sees a key.

`CLEANING` always applies. `REPAIRS` could undo what the model itself wrote, so they make a second
reading of the text, which the p-value pays for.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Edit = tuple[int, int, str]  # start, end, replacement
Step = Callable[[str], Iterable[Edit]]  # edits ascend and do not overlap

_LINE_END = re.compile("\r\n?")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060-\u2064\ufeff\ud800-\udfff]")
_ODD_SPACE = re.compile("[\u00a0\u2000-\u200a]")
_NOT_ASCII = re.compile("[\x00-\x7f]?[^\x00-\x7f]+")  # composition never reaches across such a run
_PLAIN = dict(zip("‘’‚“”„\u202f\u2028\u2029\f", "'''\"\"\" \n\n\n", strict=True))
_PLAIN |= {"…": "...", "ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
_TYPESET = re.compile(f"[{''.join(_PLAIN)}]")
_SPARE_SPACE = re.compile(r" (?<=\S )(?: *(?=\n)| +(?=\S))")
_LIST_ITEM = re.compile(r"(?:[-*+•#>|]+|\d{1,3}[.)])\s|```")
_WRAP_WIDTHS = range(30, 200)
_FULL_LINE = 0.85  # of the width; in a proportional font, full lines differ in their number of characters


def _line_ends(text: str) -> Iterable[Edit]:
    return ((*match.span(), "\n") for match in _LINE_END.finditer(text)) if "\r" in text else ()


def _invisible(text: str) -> Iterable[Edit]:
    if text.isascii():
        return
    for match in _INVISIBLE.finditer(text):
        # Joiners are part of spelling from the Arabic block upwards: in Persian, Hindi and emoji.
        before = text[match.start() - 1 : match.start()]
        if match[0] not in "\u200c\u200d" or before < "\u0600" or _INVISIBLE.match(before):
            yield *match.span(), ""


def _odd_spaces(text: str) -> Iterable[Edit]:
    # Not left to the repairs: in place of every space, they would leave no trace of the mark to act on.
    return () if text.isascii() else ((*match.span(), " ") for match in _ODD_SPACE.finditer(text))


def _accents(text: str) -> Iterable[Edit]:
    if not unicodedata.is_normalized("NFC", text):
        for match in _NOT_ASCII.finditer(text):
            yield *match.span(), unicodedata.normalize("NFC", match[0])


def _margins(text: str) -> Iterable[Edit]:
    # The first line keeps its indent: a completion's first token usually begins with a space.
    end = len(text.rstrip())
    if start := text.rfind("\n", 0, min(end, len(text) - len(text.lstrip()))) + 1:
        yield 0, start, ""
    if end < len(text):
        yield end, len(text), ""


def _typography(text: str) -> Iterable[Edit]:
    return () if text.isascii() else ((*match.span(), _PLAIN[match[0]]) for match in _TYPESET.finditer(text))


def _spare_spaces(text: str) -> Iterable[Edit]:
    """At the end of a line, or doubled between words. A stray one or two are not worth a second reading."""
    if text.count("  ") + text.count(" \n") > 2:
        for match in _SPARE_SPACE.finditer(text):
            yield *match.span(), "" if text[match.end()] == "\n" else " "


def _wrapping(text: str) -> Iterable[Edit]:
    """Join two lines where the second one's first word would not have fitted on the first."""
    lines = text.split("\n")
    lengths = sorted(len(line) for line in lines if len(line) in _WRAP_WIDTHS)
    if not lengths:
        return
    full = _FULL_LINE * lengths[len(lengths) * 9 // 10]
    end = -1
    for line, following in pairwise(lines):
        end += len(line) + 1
        left, right = line.rstrip(), following.lstrip()
        if not left or not right or len(line) >= _WRAP_WIDTHS.stop or _LIST_ITEM.match(right):
            continue
        if len(left) + 1 + len(right.partition(" ")[0]) > full:
            unspaced = (left[-1] == "-" and left[-2:-1].isalpha()) or _is_wide(left[-1]) or _is_wide(right[0])
            yield end - len(line) + len(left), end + 1 + len(following) - len(right), "" if unspaced else " "


def _is_wide(character: str) -> bool:
    """Chinese or Japanese, which break lines without a space."""
    return unicodedata.east_asian_width(character) in "WF" and not "가" <= character <= "힣"


CLEANING: tuple[Step, ...] = (_line_ends, _invisible, _odd_spaces, _accents, _margins)
REPAIRS: tuple[Step, ...] = (_typography, _spare_spaces, _wrapping)


def rewrite(text: str, steps: Sequence[Step]) -> str:
    for step in steps:
        pieces: list[str] = []
        kept = 0
        for start, end, replacement in step(text):
            pieces += text[kept:start], replacement
            kept = end
        if pieces:
            text = "".join([*pieces, text[kept:]])
    return text


def original_offsets(text: str, steps: Sequence[Step], offsets: NDArray[np.intp]) -> NDArray[np.intp]:
    """Where `offsets` into `rewrite(text, steps)` lie in `text`."""
    if not steps:
        return offsets
    offsets = original_offsets(rewrite(text, steps[:1]), steps[1:], offsets)
    edits = np.fromiter(((start, end, len(new)) for start, end, new in steps[0](text)), (np.intp, 3))
    if not len(edits):
        return offsets
    start, end, length = np.vstack([(0, 0, 0), edits]).T
    new_end = end + np.cumsum(length - (end - start))
    edit = np.searchsorted(new_end - length, offsets, side="right") - 1  # the last one at or before
    inside = np.minimum(start[edit] + offsets - (new_end - length)[edit], end[edit])
    return np.where(offsets < new_end[edit], inside, end[edit] + offsets - new_end[edit])
