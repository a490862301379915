"""SipHash-2-4 over uint32 ids, as in `scheme/siphash.py`."""

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.fields import NOISE_STATE


@triton.jit
def _rotate(word: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (word << BITS) | (word >> (64 - BITS))


@triton.jit
def _rounds(state: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    a, b, c, d = state
    for _ in tl.static_range(COUNT):
        a += b
        b = _rotate(b, 13) ^ a
        c += d
        d = _rotate(d, 16) ^ c
        a = _rotate(a, 32) + d
        d = _rotate(d, 21) ^ a
        c += b
        b = _rotate(b, 17) ^ c
        c = _rotate(c, 32)
    return a, b, c, d


@triton.jit
def _absorb(state: tl.tuple, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    word = low.to(tl.uint64) | (high.to(tl.uint64) << 32)
    a, b, c, d = _rounds((state[0], state[1], state[2], state[3] ^ word), 2)
    return a ^ word, b, c, d


@triton.jit
def _start(words: tl.tensor, like: tl.tensor) -> tl.tuple:
    zero = tl.zeros_like(like).to(tl.int64)
    return (
        (zero + tl.load(words)).to(tl.uint64),
        (zero + tl.load(words + 1)).to(tl.uint64),
        (zero + tl.load(words + 2)).to(tl.uint64),
        (zero + tl.load(words + 3)).to(tl.uint64),
    )


@triton.jit
def _finish(state: tl.tuple, last: tl.tensor, length: tl.tensor) -> tl.tensor:
    a, b, c, d = _absorb(state, last, length << 24)
    a, b, c, d = _rounds((a, b, c ^ 0xFF, d), 4)
    return a ^ b ^ c ^ d


@triton.jit
def keyed_values(start: tl.tensor, texture_key: tl.tensor, window: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    a, b, c, d = _start(start, tokens)
    for i in range(0, window, 2):
        high = tl.where(i + 1 < window, tl.load(texture_key + i + 1), tokens)
        a, b, c, d = _absorb((a, b, c, d), tl.load(texture_key + i), high)
    return _finish((a, b, c, d), tl.where(window % 2 == 0, tokens, 0), 4 * (window + 1))


@triton.jit
def noise(request: tl.tensor, position: tl.tensor) -> tl.tensor:
    return _finish(_start(request + NOISE_STATE, position), position, tl.full((), 4, tl.int64))
