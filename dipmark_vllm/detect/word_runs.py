"""Hashes of runs of words, by which the same wording is recognised in two texts. No key is involved.

Case, punctuation, numbers and spacing are ignored, so a match survives lost Markdown and new line breaks.
"""

import re
import zlib
from array import array
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character counts as a word
_LETTER = rf"[^\W\d_{_UNSPACED}]"
_WORD = re.compile(rf"{_LETTER}+|[{_UNSPACED}]")
_PIECE = re.compile(rf".{{1,65536}}{_LETTER}*", re.DOTALL)  # it ends with a whole word
_MOST_KEPT = 1 << 16
_LONGEST_KEPT = 32  # characters
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class _Known(dict[str, bytes]):
    """The hashes of the words in what stands between two spaces. Short ones are kept, as they recur."""

    def __missing__(self, chunk: str) -> bytes:
        hashes = array("I", [zlib.crc32(word.casefold().encode()) for word in _WORD.findall(chunk)]).tobytes()
        if len(self) >= _MOST_KEPT:
            self.clear()
        if len(chunk) <= _LONGEST_KEPT:
            self[chunk] = hashes
        return hashes


_known = _Known()


def word_hashes(text: str) -> NDArray[np.uint32]:
    by_piece = (b"".join(map(_known.__getitem__, piece[0].split())) for piece in _PIECE.finditer(text))
    return np.frombuffer(b"".join(by_piece), np.uint32)


def word_spans(text: str) -> Iterator[tuple[int, int]]:
    return map(re.Match.span, _WORD.finditer(text))


def run_hashes(words: NDArray[np.uint32], length: int) -> Hashes:
    """One for each run of `length` words, or of as many token ids."""
    hashes = np.zeros(max(len(words) - length + 1, 0), np.uint64)
    for place in range(length):
        hashes += words[place : place + len(hashes)]
        hashes *= _MULTIPLIER
    return hashes
