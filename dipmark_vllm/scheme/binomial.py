"""The p-value of a count of green outcomes."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

_TERMS_AT_A_TIME = 400  # enough for a text of some 300 tokens in one go
_NEGLIGIBLE = 1e-13  # a term's share of the sum so far, from which the rest is left out


def log_binomial_tail(green: ArrayLike, trials: ArrayLike, chance: float) -> Floats:
    """ln P(X ≥ green) for X ~ Binomial(trials, chance), elementwise. It never underflows."""
    greens, counts = np.broadcast_arrays(np.asarray(green, float), np.asarray(trials, float))
    log_tail = np.zeros(greens.shape)

    above = greens > counts * chance
    if above.any():
        log_tail[above] = _log_far_tail(greens[above], counts[above], chance)

    # Up to the mean, it is what the far tail of the red outcomes leaves.
    below = ~above & (greens > 0)
    if below.any():
        reds = counts[below] - greens[below] + 1
        log_tail[below] = np.log1p(-np.exp(_log_far_tail(reds, counts[below], 1 - chance)))
    return log_tail


def _log_far_tail(k: Floats, n: Floats, chance: float) -> Floats:
    """ln P(X ≥ k) for k above the mean, where each probability is a falling multiple of the one before."""
    log_ways = np.fromiter(map(_log_ways, n.tolist(), k.tolist()), float)
    log_first = log_ways + k * math.log(chance) + (n - k) * math.log1p(-chance)

    odds = chance / (1 - chance)
    total = np.ones(len(k))  # in multiples of P(X = k)
    term = np.ones(len(k))
    steps = np.arange(_TERMS_AT_A_TIME, dtype=float)
    while len(unfinished := (term > _NEGLIGIBLE * total).nonzero()[0]):
        outcome = k[unfinished, None] + steps
        ratios = (n[unfinished, None] - outcome) * odds / (outcome + 1)
        terms = ratios.cumprod(axis=1)  # zero from X = n on
        total[unfinished] += term[unfinished] * terms.sum(axis=1)
        term[unfinished] *= terms[:, -1]
        steps += _TERMS_AT_A_TIME
    return log_first + np.log(total)


def _log_ways(n: float, k: float) -> float:
    """ln of n choose k. Importing SciPy's takes longer than a detection."""
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
