"""The keyed value h: SipHash-2-4 of a texture key followed by a candidate token."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint64]

BLOCK = 65536  # messages at a time: more leave the CPU's cache, and fewer make threads queue for the GIL
_SHIFTS = [np.array(bits, np.uint64) for bits in range(64)]  # NumPy would convert an int at every call


def start_state(secret: bytes) -> Words:
    """SipHash's four state words once the 16-byte secret is mixed in."""
    constants = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8")
    return constants ^ np.frombuffer(secret * 2, "<u8")


def keyed_values(secret: bytes, texture_keys: ArrayLike, tokens: ArrayLike) -> Words:
    """h for `tokens` [n], after one texture key [window] or after one each [n, window]."""
    candidates = np.asarray(tokens)
    keys = np.broadcast_to(texture_keys, (len(candidates), np.shape(texture_keys)[-1]))
    h = np.empty(len(candidates), np.uint64)
    for first in range(0, len(candidates), BLOCK):
        block = slice(first, first + BLOCK)
        h[block] = siphash(secret, message_words([*keys[block].T, candidates[block]]))
    return h


def message_words(columns: Sequence[NDArray[np.integer]]) -> Words:
    """[words, n]: the messages whose uint32 ids are `columns`, each [n]."""
    # A message is padded to whole 64-bit words, and its top byte holds its length.
    halves = np.zeros((len(columns) // 2 + 1, len(columns[0]), 2), "<u4")
    for place, column in enumerate(columns):
        halves[place // 2, :, place % 2] = column
    halves[-1, :, 1] = 4 * len(columns) << 24
    return halves.view("<u8")[:, :, 0]


def siphash(secret: bytes, words: Words) -> Words:
    state = np.empty((5, words.shape[1]), np.uint64)
    state[:4] = start_state(secret)[:, None]
    a, b, c, d, scratch = state
    for word in words:
        d ^= word
        _rounds(a, b, c, d, scratch, count=2)
        a ^= word
    c ^= np.uint64(0xFF)
    _rounds(a, b, c, d, scratch, count=4)
    return a ^ b ^ c ^ d


def _rounds(a: Words, b: Words, c: Words, d: Words, scratch: Words, count: int) -> None:
    def rotate(word: Words, bits: int) -> None:
        np.right_shift(word, _SHIFTS[64 - bits], scratch)
        word <<= _SHIFTS[bits]
        word |= scratch

    def mix(total: Words, other: Words, bits: int) -> None:
        total += other
        rotate(other, bits)
        other ^= total

    for _ in range(count):
        mix(a, b, 13)
        rotate(a, 32)
        mix(c, d, 16)
        mix(a, d, 21)
        mix(c, b, 17)
        rotate(c, 32)
