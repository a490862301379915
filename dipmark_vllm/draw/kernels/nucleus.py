"""A row's plan: which tokens survive min-p, top-k and top-p, and how the particles spread over its chunks."""

from typing import NamedTuple

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.cut import ALL_TIES, Row, find_cut, load_tile, mass_within
from dipmark_vllm.draw.kernels.fields import (
    ADMISSION,
    EXACT,
    HEAD_CHUNKS,
    LAST_TIE,
    LEVEL,
    MIN_P,
    PARTICLE_COUNT,
    PARTICLES,
    PEAK,
    PLAN_FIELDS,
    TAIL_MASS,
    TOP_K,
    TOP_P,
    real_field,
    row_request,
)
from dipmark_vllm.draw.kernels.summary import NO_LOGIT, bits_per_logit, load_chunks, mass_of

_UNDERFLOW_BITS = tl.constexpr(120.0)  # a token this far below the peak has no float32 mass to lose
_BOUND_STEPS = tl.constexpr(8)
_TAIL_WEIGHT = tl.constexpr(2.0**30)
_TIE = tl.constexpr(1 << 16)  # a chunk's tally: tokens above the cut, plus this for each one on it


class Summary(NamedTuple):
    peaks: tl.tensor  # of each chunk
    masses: tl.tensor
    peak: tl.tensor  # of the row
    total: tl.tensor
    scale: tl.tensor


@triton.jit
def _bound(summary: Summary, floor: tl.tensor, request: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A logit that no survivor is below, from the chunks' peaks and masses alone."""
    peaks, scale, high = summary.peaks, summary.scale, summary.peak
    top_k = tl.load(request + TOP_K).to(tl.float32)
    # Each chunk that reaches a level has at least its peak above it, and at most WIDTH - 1 tokens below it.
    budget = tl.where(top_k > 0, top_k, real_field(request, TOP_P) * summary.total)
    at_least = tl.where(top_k > 0, 1.0, mass_of(peaks, high, scale))
    whole = tl.where(top_k > 0, 0.0, summary.masses)
    peak, bound = high, floor
    low = tl.min(tl.where(peaks >= floor, peaks, peak), 0)
    for _ in range(_BOUND_STEPS):
        level = low + (high - low) * 0.5
        sure = tl.maximum(at_least, whole - (WIDTH - 1) * mass_of(level, peak, scale))
        enough = tl.sum(tl.where(peaks >= level, sure, 0.0), 0) >= budget
        bound = tl.where(enough, level, bound)
        low, high = tl.where(enough, level, low), tl.where(enough, high, level)
    return bound


@triton.jit
def _cut(
    row: Row,
    level: tl.tensor,
    total: tl.tensor,
    request: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Top-k, and then top-p of what min-p and top-k left: the lowest logit kept, and how many on it."""
    top_k, top_p = tl.load(request + TOP_K).to(tl.float32), real_field(request, TOP_P)
    ties = tl.full((), ALL_TIES, tl.int32)
    if top_k > 0:
        level, ties = find_cut(row, level, top_k, tl.zeros((), tl.float32), VOCAB, WIDTH, TILE)
    if top_p < 1:
        if (top_k > 0) | (real_field(request, MIN_P) > 0):
            total = mass_within(row, level, ties, VOCAB, WIDTH, TILE)
        p_level, p_ties = find_cut(row, level, top_p * total, row.scale, VOCAB, WIDTH, TILE)
        ties = tl.where(p_level == level, tl.minimum(ties, p_ties), p_ties)
        level = p_level
    return level, ties


@triton.jit
def _survivors(
    row: Row,
    level: tl.tensor,
    ties: tl.tensor,
    listed: tl.tensor,
    chunk_masses: tl.tensor,
    chunk_tallies: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Each chunk's surviving tokens and mass, and the id of the last tie kept."""
    peak, scale = row.peak, row.scale
    for first in range(0, row.length, TILE):
        chunks, exists, x = load_tile(row, first, VOCAB, WIDTH, TILE)
        above = tl.where(x > level, mass_of(x, peak, scale), 0.0)
        tl.store(chunk_masses + chunks, tl.sum(above, 1), mask=exists)
        tl.store(chunk_tallies + chunks, tl.sum((x > level) + (x == level) * _TIE, 1), mask=exists)
    tl.debug_barrier()

    every = tl.arange(0, listed.shape[0])
    tallies = tl.load(chunk_tallies + every, mask=listed, other=0)
    tied = tallies // _TIE
    kept_ties = tl.minimum(tl.maximum(ties - (tl.cumsum(tied, 0) - tied), 0), tied)
    masses = tl.load(chunk_masses + every, mask=listed, other=0.0) + kept_ties * mass_of(level, peak, scale)

    last = tl.max(tl.where(kept_ties > 0, every * _TIE + kept_ties, 0), 0) + tl.zeros((1,), tl.int32)
    on_level = load_chunks(row.logits, last // _TIE, last > 0, VOCAB, WIDTH) == level
    before = tl.sum((tl.cumsum(on_level.to(tl.int32), 1) < (last % _TIE)[:, None]).to(tl.int32), 1)
    return tallies % _TIE + kept_ties, masses, tl.max(last // _TIE * WIDTH + before, 0)


@triton.jit
def _tail_weights(masses: tl.tensor, plan: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Set the heaviest chunks aside as the head, and weigh the others."""
    every = tl.arange(0, masses.shape[0])
    # The low bits name the chunk, so that one maximum finds it.
    ranks = (masses.to(tl.int32, bitcast=True) & -masses.shape[0]) | every
    for place in range(EXACT // WIDTH):
        heaviest = tl.max(ranks, 0)
        tl.store(plan + HEAD_CHUNKS + place, heaviest % masses.shape[0])
        ranks = tl.where(ranks == heaviest, -1, ranks)
    masses = tl.where(ranks < 0, 0.0, masses)
    tail_mass = tl.sum(masses, 0)
    tl.store(plan + TAIL_MASS, tail_mass)
    # Integers add up exactly, so no particle lands in an empty chunk. Rounding up drops no chunk.
    return tl.ceil(masses * (_TAIL_WEIGHT / tl.maximum(tail_mass, 1e-28))).to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=["slots"])
def nucleus_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    requests: tl.tensor,
    slots: tl.tensor,
    chunk_peaks: tl.tensor,  # [rows, CHUNKS]
    chunk_masses: tl.tensor,  # [rows, CHUNKS], overwritten
    shortlists: tl.tensor,  # scratch [rows, CHUNKS]
    chunk_weights: tl.tensor,  # out [rows, CHUNKS], cumulative: survivors, or tail mass where it is resampled
    plans: tl.tensor,  # out [rows, PLAN_FIELDS]
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    request = row_request(requests, slots, index)
    if tl.load(request + ADMISSION) == 0:
        return
    logits += index * row_stride
    chunk_masses += index * CHUNKS
    chunk_weights += index * CHUNKS
    shortlist, plan = shortlists + index * CHUNKS, plans + index * PLAN_FIELDS
    scale, min_p = bits_per_logit(request), real_field(request, MIN_P)
    has_cut = (tl.load(request + TOP_K) > 0) | (real_field(request, TOP_P) < 1)

    every = tl.arange(0, PADDED_CHUNKS)
    peaks = tl.load(chunk_peaks + index * CHUNKS + every, mask=every < CHUNKS, other=NO_LOGIT)
    masses = tl.load(chunk_masses + every, mask=every < CHUNKS, other=0.0)
    peak = tl.max(peaks, 0)
    if peak == NO_LOGIT:
        tl.store(plan + PARTICLE_COUNT, 0)
        return
    masses *= mass_of(peaks, peak, scale)
    level = peak + tl.maximum(tl.log2(min_p), -_UNDERFLOW_BITS) / scale
    last_tie = tl.full((), VOCAB, tl.int32)

    # A grammar can leave few tokens without any setting, and those rows are exact too.
    counts = (peaks >= level).to(tl.int32)
    if has_cut | (min_p > 0) | (tl.sum(counts, 0) <= EXACT):
        total = tl.sum(masses, 0)
        # Top-p takes its share of all that min-p leaves, so without top-k none of that may go unlisted.
        if (tl.load(request + TOP_K) > 0) | (has_cut & (min_p == 0)):
            level = _bound(Summary(peaks, masses, peak, total, scale), level, request, WIDTH)
        listed = peaks >= level
        places = tl.cumsum(listed.to(tl.int32), 0)
        tl.store(shortlist + places - 1, every, mask=listed)
        row = Row(logits, shortlist, tl.max(places, 0), peak, scale)
        tl.debug_barrier()
        level, ties = _cut(row, level, total, request, VOCAB, WIDTH, TILE)
        counts, masses, last_tie = _survivors(
            row, level, ties, listed, chunk_masses, chunk_weights, VOCAB, WIDTH, TILE
        )

    survivors = tl.sum(counts, 0)
    weights = counts
    if survivors > EXACT:
        weights = _tail_weights(masses, plan, WIDTH)
    weights = tl.cumsum(weights, 0)
    tl.debug_barrier()
    tl.store(chunk_weights + every, weights, mask=every < CHUNKS)
    tl.store(plan + PEAK, peak)
    tl.store(plan + LEVEL, level)
    tl.store(plan + LAST_TIE, last_tie)
    tl.store(plan + PARTICLE_COUNT, tl.where(survivors > EXACT, PARTICLES, survivors))
