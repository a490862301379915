"""The tail of a sum of independent bits with integer weights. It is exact, or errs on the safe side.

For any θ > 0, P(S ≥ x) = M(θ)·e^(−θx) · Σ_{j ≥ 0} e^(−θj)·Q(x + j), where M is the moment generating
function of S, and Q is its distribution tilted by θ. With θ chosen so that Q centres on x, the sum is far
from underflow, and a Fourier transform gives Q folded onto a circle. Folding moves mass to a smaller j, where
it counts for more, so the result can only be too high. The circle is so wide that the excess is negligible.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_CIRCLE_DEVIATIONS = 14
_NEWTON_STEPS = 30
_STEEPEST = 12.0  # θ, where the total is the highest possible one
_NEGLIGIBLE_LOG = -30.0  # a frequency this faint is not computed, and its bound is added to the result


def log_weighted_tail(
    weights: NDArray[np.integer], bits: NDArray[np.integer], chance: float, total: int
) -> float:
    """ln P(S ≥ total), where S has `bits[i]` bits of weight `weights[i]`, and each is 1 with `chance`."""
    is_used = (bits > 0) & (weights != 0)
    weights, bits = weights[is_used], bits[is_used]
    if total <= bits @ weights.clip(max=0):  # the lowest possible sum
        return 0.0
    log_odds = math.log(chance / (1 - chance))
    theta = _tilt(weights, bits, log_odds, total)
    log_moment = bits @ (np.logaddexp(0, log_odds + theta * weights) + math.log1p(-chance))
    folded = _folded_sum(weights, bits, _sigmoid(log_odds + theta * weights), theta, total)
    return min(float(log_moment) - theta * total + math.log(folded), 0.0)


def _tilt(weights: NDArray[np.integer], bits: NDArray[np.integer], log_odds: float, total: int) -> float:
    """A θ under which the mean of S is near `total`, or one deviation up where `total` is less than that."""
    least = 0.0
    theta = 0.0
    for _ in range(_NEWTON_STEPS):
        tilted = _sigmoid(log_odds + theta * weights)
        shortfall = total - bits @ (weights * tilted)
        deviation = math.sqrt(bits @ (weights**2 * tilted * (1 - tilted))) + 1e-9
        least = least or min(1 / deviation, _STEEPEST)
        if theta and abs(shortfall) < deviation / 4:
            break
        step = min(shortfall / deviation**2, theta + 1 / np.abs(weights).max())  # a long step could overshoot
        before, theta = theta, min(max(theta + step, theta / 2, least), _STEEPEST)
        if theta == before:
            break
    return theta


def _folded_sum(
    weights: NDArray[np.integer], bits: NDArray[np.integer], tilted: Floats, theta: float, total: int
) -> float:
    """Σ_j e^(−θj)·Q(total + j), where bit i is 1 with the chance `tilted[i]` under Q."""
    spreads = bits * tilted * (1 - tilted)
    deviation = math.sqrt(spreads @ weights**2)
    size = 1 << int(_CIRCLE_DEVIATIONS * (deviation + np.abs(weights).max() + 1 / theta)).bit_length()

    # |φ(ω)| ≤ exp(−Σ spread·(1 − cos(weight·ω))) for the characteristic function φ of Q.
    log_bounds = np.fft.rfft(np.bincount(weights % size, spreads, size)).real - spreads.sum()
    kept = np.flatnonzero(log_bounds > _NEGLIGIBLE_LOG)
    omega = 2 * np.pi * kept / size
    with np.errstate(divide="ignore"):
        factors = 1 - tilted + tilted * np.exp(1j * np.outer(omega, weights))
        phi = np.exp(np.log(np.abs(factors)) @ bits + 1j * (np.angle(factors) @ bits - omega * total))

    # By Parseval's theorem, with the transform of e^(−θj). Each ω but 0 and π also stands for its mirror.
    decay = -math.expm1(-theta * size) / (1 - np.exp(-theta - 1j * omega))
    mirrors = np.where((kept == 0) | (kept == size // 2), 1, 2)
    left_out = math.exp(_NEGLIGIBLE_LOG) / -math.expm1(-theta)
    return min(max(mirrors @ (phi * decay).real / size, 0.0) + left_out, 1.0)


def _sigmoid(x: Floats) -> Floats:
    return 0.5 + 0.5 * np.tanh(x / 2)
