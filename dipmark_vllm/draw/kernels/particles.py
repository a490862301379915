"""The particles that stand for a row's distribution: a token and a mass each.

Up to EXACT survivors are each one particle, in the order of their ids. Beyond that the head's tokens keep
their mass, and systematic resampling gives each tail token its own mass on average.
"""

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.fields import (
    ADMISSION,
    EXACT,
    HEAD_CHUNKS,
    LAST_TIE,
    LEVEL,
    PARTICLE_COUNT,
    PARTICLES,
    PEAK,
    PLAN_FIELDS,
    TAIL_MASS,
    row_request,
)
from dipmark_vllm.draw.kernels.siphash import noise
from dipmark_vllm.draw.kernels.summary import bits_per_logit, load_chunks, mass_of
from dipmark_vllm.scheme.request import NOISE_BITS

_OFFSETS = tl.constexpr(2 ** (64 - NOISE_BITS))
_TAIL_PARTICLES = tl.constexpr(PARTICLES.value - EXACT.value)


@triton.jit
def _find_chunks(
    cumulative: tl.tensor, targets: tl.tensor, CHUNKS: tl.constexpr, STEPS: tl.constexpr
) -> tl.tuple:
    """The chunk that each integer target falls in, and how far into it, from 0 to 1."""
    chunks, start = tl.zeros_like(targets), tl.zeros_like(targets)
    for step in tl.static_range(STEPS - 1, -1, -1):
        ahead = chunks + (1 << step)
        passed = tl.load(cumulative + ahead - 1, mask=ahead < CHUNKS, other=2**31 - 1)
        chunks, start = tl.where(passed <= targets, ahead, chunks), tl.where(passed <= targets, passed, start)
    return chunks, (targets - start + 0.5) / tl.maximum(tl.load(cumulative + chunks) - start, 1)


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def particles_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    requests: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    chunk_weights: tl.tensor,
    plans: tl.tensor,
    particle_tokens: tl.tensor,  # out [rows, PARTICLES]
    particle_masses: tl.tensor,  # likewise
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    SEARCH_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request, plan = row_request(requests, slots, row), plans + row * PLAN_FIELDS
    first, count = tl.program_id(1) * TILE, tl.load(plan + PARTICLE_COUNT).to(tl.int32)
    if (tl.load(request + ADMISSION) == 0) | (first >= count):
        return
    particles = first + tl.arange(0, TILE)
    in_head, in_tail = (count > EXACT) & (first < EXACT), first >= EXACT

    if in_head:
        chunks = tl.load(plan + HEAD_CHUNKS + particles // WIDTH).to(tl.int32)
        depths = (particles % WIDTH + 0.5) / WIDTH
    else:
        cumulative = chunk_weights + row * CHUNKS
        targets = particles
        if in_tail:
            offset = (noise(request, tl.load(positions + row)) % _OFFSETS).to(tl.int64)
            total = tl.load(cumulative + CHUNKS - 1).to(tl.int64)
            targets = (((particles - EXACT) * total + offset * total // _OFFSETS) // _TAIL_PARTICLES).to(
                tl.int32
            )
        chunks, depths = _find_chunks(cumulative, targets, CHUNKS, SEARCH_STEPS)

    x = load_chunks(logits + row * row_stride, chunks, particles < count, VOCAB, WIDTH)
    lanes = tl.arange(0, WIDTH)[None, :]
    level, last_tie = tl.load(plan + LEVEL).to(tl.float32), tl.load(plan + LAST_TIE).to(tl.int32)
    survives = (x > level) | ((x == level) & (chunks[:, None] * WIDTH + lanes <= last_tie))
    masses = tl.where(survives, mass_of(x, tl.load(plan + PEAK).to(tl.float32), bits_per_logit(request)), 0.0)

    # Within its chunk a particle goes by mass in the tail, and by count elsewhere.
    weights = tl.where(in_tail, masses, (survives | in_head).to(tl.float32))
    before = tl.cumsum(weights, 1) - weights
    reached = (weights > 0) & (before <= (depths * tl.sum(weights, 1))[:, None])
    lane = tl.max(tl.where(reached, lanes, 0), 1)
    mass = tl.sum(tl.where(lanes == lane[:, None], masses, 0.0), 1)
    share = (tl.load(plan + TAIL_MASS) / _TAIL_PARTICLES).to(tl.float32)
    tokens = chunks * WIDTH + lane

    out = row * PARTICLES + particles
    tl.store(particle_tokens + out, tokens)
    tl.store(particle_masses + out, tl.where(in_tail & (mass > 0), share, mass))
