"""Where top-k or top-p cuts a row, found by narrowing a bracket of logits over a shortlist of chunks."""

from typing import NamedTuple

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.summary import NO_LOGIT, load_chunks, mass_of

_UNBOUNDED = tl.constexpr(float("inf"))
ALL_TIES = tl.constexpr(1 << 30)


class Row(NamedTuple):
    """A row of logits, with the chunks in which its cut can lie."""

    logits: tl.tensor
    shortlist: tl.tensor
    length: tl.tensor  # of the shortlist
    peak: tl.tensor
    scale: tl.tensor


class Bracket(NamedTuple):
    """The cut is in [low, ceiling), and `above` is the weight from `ceiling` up."""

    low: tl.tensor
    ceiling: tl.tensor
    above: tl.tensor


@triton.jit
def load_tile(
    row: Row, first: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    at = first + tl.arange(0, TILE)
    exists = at < row.length
    chunks = tl.load(row.shortlist + at, mask=exists, other=0)
    return chunks, exists, load_chunks(row.logits, chunks, exists, VOCAB, WIDTH)


@triton.jit
def _pivot(low: tl.tensor, high: tl.tensor, SHARE: tl.constexpr) -> tl.tensor:
    pivot = low + (high - low) * SHARE
    return tl.where(pivot > low, pivot, high)  # neighbouring floats have nothing between them


@triton.jit
def _narrow(bracket: Bracket, pivot: tl.tensor, weight: tl.tensor, budget: tl.tensor) -> tl.tuple:
    short = (weight < budget) & (pivot > bracket.low)
    lowers = short & (pivot < bracket.ceiling)
    low = tl.where(short, bracket.low, tl.maximum(bracket.low, pivot))
    return Bracket(low, tl.where(lowers, pivot, bracket.ceiling), tl.where(lowers, weight, bracket.above))


@triton.jit
def find_cut(
    row: Row,
    low: tl.tensor,
    budget: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The logit, from `low` up, at which the tokens' weight reaches `budget`, and how many ties that takes.

    Weight is mass at `scale`, so a scale of 0 counts tokens. A budget out of reach keeps every token.
    """
    length, peak = row.length, row.peak
    high = peak
    ceiling, above = tl.full((), _UNBOUNDED, tl.float32), tl.zeros((), tl.float32)
    first_tile = load_tile(row, 0, VOCAB, WIDTH, TILE)[2]
    while low < high:
        pivot1, pivot2 = _pivot(low, high, 0.2), _pivot(low, high, 0.4)
        pivot3, pivot4 = _pivot(low, high, 0.6), _pivot(low, high, 0.8)
        zeros = tl.zeros((TILE, WIDTH), tl.float32)
        from1, from2, from3, from4 = zeros, zeros, zeros, zeros
        least, most = zeros + _UNBOUNDED, zeros + NO_LOGIT
        upcoming = first_tile
        for following in range(TILE, length + TILE, TILE):
            # Loading a tile ahead hides its latency.
            x, upcoming = upcoming, load_tile(row, following, VOCAB, WIDTH, TILE)[2]
            weight = mass_of(x, peak, scale)
            from1 = tl.where(x >= pivot1, from1 + weight, from1)
            from2 = tl.where(x >= pivot2, from2 + weight, from2)
            from3 = tl.where(x >= pivot3, from3 + weight, from3)
            from4 = tl.where(x >= pivot4, from4 + weight, from4)
            least = tl.where(x >= low, tl.minimum(least, x), least)
            most = tl.where(x < ceiling, tl.maximum(most, x), most)
        # Joined, reductions share one round of barriers.
        odd, even = tl.split(tl.sum(tl.sum(tl.join(tl.join(from1, from3), tl.join(from2, from4)), 1), 0))
        weight1, weight3 = tl.split(odd)
        weight2, weight4 = tl.split(even)
        negated_lowest, highest = tl.split(tl.max(tl.max(tl.join(-least, most), 1), 0))
        # Moving the ends onto real logits ends the search as soon as one value is left.
        bracket = _narrow(Bracket(-negated_lowest, ceiling, above), pivot1, weight1, budget)
        bracket = _narrow(bracket, pivot2, weight2, budget)
        bracket = _narrow(bracket, pivot3, weight3, budget)
        low, ceiling, above = _narrow(bracket, pivot4, weight4, budget)
        high = tl.minimum(highest, ceiling)
    ties = tl.ceil(tl.div_rn(budget - above, mass_of(low, peak, scale)))
    return low, tl.minimum(tl.maximum(ties, 1.0), ALL_TIES).to(tl.int32)


@triton.jit
def mass_within(
    row: Row,
    level: tl.tensor,
    ties: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """The mass of the tokens that a cut keeps."""
    peak, scale = row.peak, row.scale
    mass, tied = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.int32)
    for first in range(0, row.length, TILE):
        x = load_tile(row, first, VOCAB, WIDTH, TILE)[2]
        mass += tl.where(x > level, mass_of(x, peak, scale), 0.0)
        tied += (x == level).to(tl.int32)
    return tl.sum(mass) + tl.minimum(tl.sum(tied), ties) * mass_of(level, peak, scale)
