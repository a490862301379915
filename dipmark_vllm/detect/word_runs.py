"""Hashes of runs of words, by which the same wording is recognised in two texts. No key is involved.

Case, punctuation, numbers and spacing are ignored, so a match survives lost Markdown and new line breaks.
"""

import re
import zlib
from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    hashes: NDArray[np.uint32]
    starts: NDArray[np.uint32]
    ends: NDArray[np.uint32]


def words_of(text: str) -> Words:
    found = array("I")
    for word in _WORD.finditer(text):
        found.extend((zlib.crc32(word[0].casefold().encode()), *word.span()))
    return Words(*np.frombuffer(found, np.uint32).reshape(-1, 3).T)


def run_hashes(words: NDArray[np.uint32], length: int) -> Hashes:
    """One for each run of `length` words, or of as many token ids."""
    hashes = np.zeros(max(len(words) - length + 1, 0), np.uint64)
    for place in range(length):
        hashes += words[place : place + len(hashes)]
        hashes *= _MULTIPLIER
    return hashes
