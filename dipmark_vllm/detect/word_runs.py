"""Hashes of runs of words, by which the same wording is recognised in two texts. No key is involved.

Case, punctuation, numbers and spacing are ignored, so a match survives lost Markdown and new line breaks.
"""

import re
import zlib
from array import array
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character counts as a word
_LETTER = rf"[^\W\d_{_UNSPACED}]"
_WORD = re.compile(rf"({_LETTER}+|[{_UNSPACED}])")
_CHUNK = re.compile(rf".{{1,65536}}{_LETTER}*", re.DOTALL)  # it ends with a whole word
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Words(NamedTuple):
    hashes: NDArray[np.uint32]
    starts: NDArray[np.uint32]
    ends: NDArray[np.uint32]


def words_of(text: str) -> Words:
    hashes, edges = array("I"), array("I")
    for chunk in _CHUNK.finditer(text):
        gaps_and_words = _WORD.split(chunk[0])
        hashes.extend(map(zlib.crc32, map(str.encode, map(str.casefold, gaps_and_words[1::2]))))
        edges.extend(islice(accumulate(map(len, gaps_and_words[:-1]), initial=chunk.start()), 1, None))
    return Words(np.frombuffer(hashes, np.uint32), *np.frombuffer(edges, np.uint32).reshape(-1, 2).T)


def run_hashes(words: NDArray[np.uint32], length: int) -> Hashes:
    """One for each run of `length` words, or of as many token ids."""
    hashes = np.zeros(max(len(words) - length + 1, 0), np.uint64)
    for place in range(length):
        hashes += words[place : place + len(hashes)]
        hashes *= _MULTIPLIER
    return hashes
