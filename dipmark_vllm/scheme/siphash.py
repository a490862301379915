"""The keyed value h: SipHash-2-4 of a texture key followed by a candidate token."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Words = NDArray[np.uint64]

_BLOCK = 8192  # messages hashed at a time, so that the state stays in the CPU's cache


def start_state(secret: bytes) -> Words:
    """SipHash's four state words once the 16-byte secret is mixed in."""
    constants = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8")
    return constants ^ np.frombuffer(secret * 2, "<u8")


def keyed_values(secret: bytes, texture_keys: ArrayLike, tokens: ArrayLike) -> Words:
    """h for `tokens` [n], after one texture key [window] or after one each [n, window]."""
    candidates = np.asarray(tokens)
    window = np.shape(texture_keys)[-1]
    keys = np.broadcast_to(texture_keys, (len(candidates), window))
    start = start_state(secret)
    h = np.empty(len(candidates), np.uint64)
    for first in range(0, len(candidates), _BLOCK):
        block = slice(first, first + _BLOCK)
        # Ids are uint32, padded to whole 64-bit words; the top byte holds the length.
        message = np.zeros((len(h[block]), (window + 3) // 2 * 2), "<u4")
        message[:, :window] = keys[block]
        message[:, window] = candidates[block]
        message[:, -1] = 4 * (window + 1) << 24
        h[block] = _siphash(start, message.view("<u8").T)
    return h


def _siphash(start: Words, words: Words) -> Words:
    state = np.repeat(start[:, None], words.shape[1], axis=1)
    for word in words:
        state[3] ^= word
        _rounds(state, 2)
        state[0] ^= word
    state[2] ^= np.uint64(0xFF)
    _rounds(state, 4)
    return np.bitwise_xor.reduce(state)


def _rounds(state: Words, count: int) -> None:
    a, b, c, d = state
    for _ in range(count):
        _mix(a, b, 13)
        _rotate(a, 32)
        _mix(c, d, 16)
        _mix(a, d, 21)
        _mix(c, b, 17)
        _rotate(c, 32)


def _mix(total: Words, other: Words, bits: int) -> None:
    total += other
    _rotate(other, bits)
    other ^= total


def _rotate(word: Words, bits: int) -> None:
    carried = word >> (64 - bits)
    word <<= bits
    word |= carried
