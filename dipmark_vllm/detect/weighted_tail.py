"""The tail of a sum of independent bits with integer weights. It is exact, or errs on the safe side.

For any θ > 0, P(S ≥ x) = M(θ)·e^(−θx) · Σ_{j ≥ 0} e^(−θj)·Q(x + j), where M is the moment generating
function of S, and Q is its distribution tilted by θ. With θ chosen so that Q centres on x, the sum is far
from underflow, and a Fourier transform gives Q folded onto a circle. Folding moves mass to a smaller j, where
it counts for more, so the result can only be too high. The circle is so wide that the excess is negligible.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer]

_CIRCLE_DEVIATIONS = 14
_NEWTON_STEPS = 30
_STEEPEST = 12.0  # θ, where the total is the highest possible one
_NEGLIGIBLE_LOG = -30.0  # a frequency this faint is not computed, and its bound is added to the result
_POINTS_AT_A_TIME = 1 << 19  # on the circles of the sums that are computed together
_LARGEST_TABLE = 1 << 16  # points times weights, up to which a table is quicker than a transform


def log_weighted_tails(weights: Integers, bits: Integers, chance: float, totals: Integers) -> Floats:
    """ln P(S ≥ total) for many sums. Sum s has `bits[s, i]` bits of `weights[i]`, each 1 with `chance`."""
    log_tails = np.zeros(len(totals))
    (rows,) = (totals > bits @ np.minimum(weights, 0)).nonzero()  # above the lowest possible sum
    counts, totals = bits[rows].compress(weights != 0, axis=1).astype(float), totals[rows]
    weights = weights[weights != 0]
    heaviest = (np.abs(weights) * (counts > 0)).max(axis=1, initial=1)

    log_odds = math.log(chance / (1 - chance))
    theta = _tilt(weights, counts, heaviest, log_odds, totals)
    tilted_log_odds = log_odds + theta[:, None] * weights
    log_moments = np.vecdot(counts, np.logaddexp(0, tilted_log_odds) + math.log1p(-chance))

    tilted = _sigmoid(tilted_log_odds)
    deviations = np.sqrt(np.vecdot(counts * tilted * (1 - tilted), weights**2))
    sizes = 2 ** np.ceil(np.log2(_CIRCLE_DEVIATIONS * (deviations + heaviest + 1 / theta))).astype(int)
    folded = np.empty(len(rows))
    for size in set(sizes.tolist()):
        (alike,) = (sizes == size).nonzero()
        at_a_time = max(_POINTS_AT_A_TIME // size, 1)
        for first in range(0, len(alike), at_a_time):
            some = alike[first : first + at_a_time]
            folded[some] = _folded_sums(weights, counts[some], tilted[some], theta[some], totals[some], size)
    log_tails[rows] = np.minimum(log_moments - theta * totals + np.log(folded), 0)
    return log_tails


def _tilt(weights: Integers, bits: Floats, heaviest: Integers, log_odds: float, totals: Integers) -> Floats:
    """A θ under which the mean of S is near its total, or one deviation up where the total is less."""
    theta = least = np.zeros(len(totals))
    weighted_bits, squared_bits = bits * weights, bits * weights**2
    for number in range(_NEWTON_STEPS):
        tilted = _sigmoid(log_odds + theta[:, None] * weights)
        shortfalls = totals - np.vecdot(weighted_bits, tilted)
        deviations = np.sqrt(np.vecdot(squared_bits, tilted * (1 - tilted))) + 1e-9
        if number == 0:
            least = np.minimum(1 / deviations, _STEEPEST)
        steps = np.minimum(shortfalls / deviations**2, theta + 1 / heaviest)  # a long step could overshoot
        moved = np.minimum(np.maximum(theta + steps, np.maximum(theta / 2, least)), _STEEPEST)
        is_settled = (theta > 0) & ((np.abs(shortfalls) < deviations / 4) | (moved == theta))
        if is_settled.all():
            break
        theta = np.where(is_settled, theta, moved)
    return theta


def _folded_sums(
    weights: Integers, bits: Floats, tilted: Floats, theta: Floats, totals: Integers, size: int
) -> Floats:
    """Σ_j e^(−θj)·Q(total + j) on a circle of `size`, where a bit is 1 with the chance `tilted` under Q."""
    # |φ(ω)| ≤ exp(−Σ spread·(1 − cos(weight·ω))) for the characteristic function φ of Q.
    spreads = bits * tilted * (1 - tilted)
    least = spreads.min(axis=0)  # what is faint even with these is faint in every sum
    heard = _heard_frequencies(weights, least, size)
    turns = 2 * np.pi / size * heard[:, None] * weights
    drops, sines = 1 - np.cos(turns), np.sin(turns)
    rows, columns = np.nonzero(np.einsum("sw,fw->sf", spreads, drops) < -_NEGLIGIBLE_LOG)

    frequencies = heard[columns]
    omega = 2 * np.pi / size * frequencies
    chances, counts = tilted.take(rows, axis=0), bits.take(rows, axis=0)
    real, imaginary = 1 - chances * drops.take(columns, axis=0), chances * sines.take(columns, axis=0)
    log_lengths = np.einsum("fw,fw->f", counts, np.log(np.maximum(real**2 + imaginary**2, 1e-300))) / 2
    angles = np.einsum("fw,fw->f", counts, np.arctan2(imaginary, real)) - omega * totals[rows]
    phi = np.exp(log_lengths + 1j * angles)

    # By Parseval's theorem, with the transform of e^(−θj). Each ω but 0 and π also stands for its mirror.
    decay = 1 - np.exp(-theta)[rows] * np.exp(-2j * np.pi / size * heard)[columns]
    mirrors = np.where(frequencies % (size // 2), 2, 1)
    sums = np.bincount(rows, mirrors * (phi / decay).real, len(bits)) * -np.expm1(-theta * size) / size
    left_out = math.exp(_NEGLIGIBLE_LOG) / -np.expm1(-theta)
    return np.minimum(np.maximum(sums, 0) + left_out, 1)


def _heard_frequencies(weights: Integers, spreads: Floats, size: int) -> Integers:
    """Those on a circle of `size` at which |φ| may be more than negligible."""
    if size * len(weights) <= _LARGEST_TABLE:
        cosine_sums = np.einsum("w,wf->f", spreads, _cosines(tuple(weights.tolist()), size))
    else:
        cosine_sums = np.fft.rfft(np.bincount(weights % size, spreads, size)).real
    return (cosine_sums > spreads.sum() + _NEGLIGIBLE_LOG).nonzero()[0]


@lru_cache(16)
def _cosines(weights: tuple[int, ...], size: int) -> Floats:
    return np.cos(np.outer(weights, 2 * np.pi / size * np.arange(size // 2 + 1)))


def _sigmoid(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(x / 2)
