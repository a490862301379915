"""DiPmark's reweight. Averaged over keyed values, both schemes return the distribution they were given."""

import numpy as np
from numpy.typing import NDArray

Masses = NDArray[np.float64]

# The α schedule of `layered`. The detector never sees it, so it is not part of the format.
ALPHA_SCALE = 0.55
ALPHA_POWER = 0.75
NEGLIGIBLE_MASS = 1e-30

_BYTE_IS_GREEN = (np.arange(256) >> np.arange(8)[:, None]) & 1 == 1  # [layer, byte]


def paper(p: Masses, order: NDArray[np.intp], alpha: float) -> Masses:
    """The published reweight: a token gets the step of F across its place in `order`."""
    cumulative = np.cumsum(p[order])
    f = np.maximum(cumulative - alpha, 0) + np.maximum(cumulative - 1 + alpha, 0)
    reweighted = np.empty_like(p)
    reweighted[order] = np.diff(f, prepend=0)
    return reweighted


def layered(p: Masses, h: NDArray[np.uint64], layers: int) -> Masses:
    """The same reweight over two classes, once a layer; bit l of h makes a token green in layer l."""
    for first in range(0, layers, 8):
        # Tokens that share a byte of h move together for eight layers, so 256 sums stand in for them.
        byte = (h >> first).astype(np.uint8)
        mass = np.bincount(byte, p, minlength=256)
        factor = np.ones(256)
        for layer in range(first, min(first + 8, layers)):
            green = _BYTE_IS_GREEN[layer - first]
            factor *= _layer_factors(mass * factor, green, layers - layer)
        p = p * factor[byte]
    return p


def _layer_factors(p: Masses, green: NDArray[np.bool_], layers_left: int) -> Masses:
    """One layer of docs/format.md: mass moves from the red tokens to the green ones."""
    green_mass = p[green].sum()
    red_mass = p[~green].sum()
    alpha = ALPHA_SCALE * (4 * green_mass * red_mass) ** ALPHA_POWER / layers_left**0.5
    moved = min(alpha, green_mass, red_mass)
    if moved <= NEGLIGIBLE_MASS:
        return np.ones_like(p)
    return np.where(green, 1 + moved / green_mass, max(1 - moved / red_mass, 0))
