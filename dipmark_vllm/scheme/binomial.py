"""The p-value of a count of green outcomes."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FAR_TAIL = 1e-200
_FRACTION_DEPTH = 16  # beyond _FAR_TAIL the continued fraction reaches float64's precision sooner


def log_binomial_tail(green: ArrayLike, trials: ArrayLike, chance: float) -> NDArray[np.float64]:
    """ln P(X ≥ green) for X ~ Binomial(trials, chance), elementwise. It never underflows."""
    from scipy.special import betainc, betaln  # the generator's processes do without SciPy

    a, n = np.broadcast_arrays(np.asarray(green, float), np.asarray(trials, float))
    b = n - a + 1
    tail = np.where(a > 0, betainc(np.maximum(a, 1), b, chance), 1.0)
    log_tail = np.asarray(np.log(np.maximum(tail, _FAR_TAIL)))
    far = tail < _FAR_TAIL
    if far.any():
        # The incomplete beta function as a logarithm and a continued fraction (DLMF 8.17.22).
        a, b = a[far], b[far]
        fraction = np.ones_like(a)
        for m in range(_FRACTION_DEPTH, -1, -1):
            fraction = 1 - (a + m) * (a + b + m) * chance / ((a + 2 * m) * (a + 2 * m + 1)) / fraction
            if m:
                fraction = 1 + m * (b - m) * chance / ((a + 2 * m - 1) * (a + 2 * m)) / fraction
        log_tail[far] = a * np.log(chance) + b * np.log1p(-chance) - betaln(a, b) - np.log(a * fraction)
    return log_tail
