"""The reweights of `scheme/reweight.py` over a row's particles, and the draw."""

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.fields import (
    ADMISSION,
    ALPHA,
    EXACT,
    LAYERS,
    MAX_WINDOW,
    PARTICLE_COUNT,
    PARTICLES,
    PLAN_FIELDS,
    SECRET_STATE,
    WINDOW,
    real_field,
    row_request,
)
from dipmark_vllm.draw.kernels.siphash import keyed_values, noise
from dipmark_vllm.scheme import reweight
from dipmark_vllm.scheme.request import NOISE_BITS

_ALPHA_SCALE = tl.constexpr(reweight.ALPHA_SCALE)
_ALPHA_POWER = tl.constexpr(reweight.ALPHA_POWER)
_NEGLIGIBLE_MASS = tl.constexpr(reweight.NEGLIGIBLE_MASS)
_WARP = tl.constexpr(32)
_NOISE_BITS = tl.constexpr(NOISE_BITS)


@triton.jit
def _layered(p: tl.tensor, h: tl.tensor, layers: tl.tensor) -> tl.tensor:
    bits, bit = h.to(tl.int32), tl.full((), 1, tl.int32)
    for layer in range(layers):
        green = (bits & bit) != 0
        bit <<= 1
        # Joined, the two sums share one round of barriers.
        green_mass, red_mass = tl.split(tl.sum(tl.join(tl.where(green, p, 0.0), tl.where(green, 0.0, p)), 0))
        balance = tl.exp2(tl.log2(4 * green_mass * red_mass) * _ALPHA_POWER)
        alpha = tl.rsqrt((layers - layer).to(tl.float32)) * _ALPHA_SCALE * balance
        moved = tl.minimum(alpha, tl.minimum(green_mass, red_mass))
        # Subtracting first leaves exactly nothing where all red mass moves; a residue could grow back.
        green_factor = tl.where(moved > _NEGLIGIBLE_MASS, (green_mass + moved) / green_mass, 1.0)
        red_factor = tl.where(moved > _NEGLIGIBLE_MASS, (red_mass - moved) / red_mass, 1.0)
        p *= tl.where(green, green_factor, red_factor)
    return p


@triton.jit
def _mass_beyond(p: tl.tensor, h: tl.tensor, mark: tl.tensor) -> tl.tensor:
    """Each particle's step of max(C − mark, 0), where C is the cumulative mass in the order of h."""
    # Bisection finds the token that straddles the mark, with no sort. Its copies share its h.
    low, high = tl.min(h, 0), tl.max(h, 0)
    while low < high:
        lower = h <= low + ((high - low) >> 1)
        if tl.sum(tl.where(lower, p, 0.0), 0) > mark:
            high = tl.max(tl.where(lower, h, low), 0)
        else:
            low = tl.min(tl.where(lower, high, h), 0)
    own = tl.sum(tl.where(h == low, p, 0.0), 0)
    beyond = tl.sum(tl.where(h <= low, p, 0.0), 0) - mark
    return p * tl.where(h == low, tl.maximum(beyond, 0.0) / tl.maximum(own, _NEGLIGIBLE_MASS), h > low)


@triton.jit
def _draw(
    tokens: tl.tensor,
    masses: tl.tensor,
    count: tl.tensor,
    request: tl.tensor,
    texture_key: tl.tensor,
    uniform: tl.tensor,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Reweight `masses` in place, and return the token drawn."""
    particles = tl.arange(0, SIZE)
    p = tl.load(masses + particles, mask=particles < count, other=0.0)
    p /= tl.sum(p, 0)
    if tl.load(texture_key) >= 0:
        candidates = tl.load(tokens + particles, mask=particles < count, other=0)
        h = keyed_values(request + SECRET_STATE, texture_key, tl.load(request + WINDOW), candidates)
        layers, alpha = tl.load(request + LAYERS).to(tl.int32), real_field(request, ALPHA)
        if layers > 0:
            p = _layered(p, h, layers)
        else:
            p = _mass_beyond(p, h, alpha) + _mass_beyond(p, h, 1 - alpha)
    tl.store(masses + particles, p)
    wide = p.to(tl.float64)
    reached = (p > 0) & (tl.cumsum(wide, 0) - wide <= uniform * tl.sum(wide, 0))
    return tl.load(tokens + tl.max(tl.where(reached, particles, 0), 0))


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def reweight_kernel(
    requests: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    texture_keys: tl.tensor,
    plans: tl.tensor,
    particle_tokens: tl.tensor,
    particle_masses: tl.tensor,  # become the marked probabilities
    drawn: tl.tensor,  # out [rows]: -1 for a row that is not ours, and 0 for one with no possible token
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = row_request(requests, slots, row)
    is_ours = tl.load(request + ADMISSION) != 0
    count = tl.load(plans + row * PLAN_FIELDS + PARTICLE_COUNT).to(tl.int32)
    if ~is_ours | (count == 0):
        tl.store(drawn + row, tl.where(is_ours, 0, -1))
        return
    uniform = (noise(request, tl.load(positions + row)) >> (64 - _NOISE_BITS)).to(tl.float64) / 2**_NOISE_BITS
    tokens, masses = particle_tokens + row * PARTICLES, particle_masses + row * PARTICLES
    texture_key = texture_keys + row * MAX_WINDOW
    if count <= _WARP:  # sums within a warp need no barrier
        token = _draw(tokens, masses, count, request, texture_key, uniform, _WARP)
    elif count <= EXACT:
        token = _draw(tokens, masses, count, request, texture_key, uniform, EXACT)
    else:
        token = _draw(tokens, masses, count, request, texture_key, uniform, PARTICLES)
    tl.store(drawn + row, token)
