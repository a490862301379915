"""The search for a marked stretch in a longer text. Lengths here count scored tokens.

The family of windows depends on nothing but the text's length, so a Bonferroni correction over it is valid.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LONG_TEXT = 200  # scored tokens from which a text is searched
GRID = 4  # tokens between the points at which a window can start or end

# A window is 8 to 15 steps long and starts on a multiple of its step, which doubles from one grid point.
# Finer grids pay more for their windows than they gain, and coarser ones miss edges.
_FIRST_LENGTHS = range(5, 16)
_LATER_LENGTHS = range(8, 16)
_TINY = 1e-9  # keeps a window without any weight from dividing by zero
_FEW_POINTS = 384

_Points = slice | NDArray[np.int16]
_Family = tuple[_Points, _Points]  # where some windows start, and where they end


class Windows(NamedTuple):
    """The best window of each text, in tokens."""

    starts: NDArray[np.intp]
    ends: NDArray[np.intp]
    tried: NDArray[np.intp]
    z_scores: NDArray[np.float64]


def best_windows(
    sums: NDArray[np.floating], variances: NDArray[np.floating], lengths: NDArray[np.intp]
) -> Windows:
    """The window with the highest z-score in each text.

    `sums` [texts, points] runs over the scores, less their means, up to each grid point. `variances` runs
    over their variances. `lengths` are the texts' own, in tokens.
    """
    rows = np.arange(len(sums))
    last_points = lengths // GRID
    sums_at_ends = np.where(np.arange(sums.shape[1]) <= last_points[:, None], sums, -np.inf)
    points = np.arange(sums.shape[1])
    shapes = _shapes(len(points) - 1)

    # NumPy's cost for each call outweighs that of a short text, so all its windows go together.
    families = [_all_windows(len(points) - 1)] if sums.size <= _FEW_POINTS else _families(shapes)
    peaks = np.empty((len(families), len(sums)))
    starts, ends = np.empty((2, *peaks.shape), np.intp)
    for number, (left, right) in enumerate(families):
        z_scores = sums_at_ends[:, right] - sums[:, left]
        z_scores /= np.sqrt(variances[:, right] - variances[:, left] + _TINY)
        highest = z_scores.argmax(axis=1)
        peaks[number] = z_scores[rows, highest]
        starts[number], ends[number] = points[left][highest], points[right][highest]

    steps, widths = shapes.T
    best = peaks.argmax(axis=0), rows
    tried = np.maximum((last_points[:, None] - widths) // steps + 1, 0).sum(axis=1)
    return Windows(starts[best] * GRID, ends[best] * GRID, tried, peaks[best])


def _families(shapes: NDArray[np.intp]) -> list[_Family]:
    return [(slice(0, -width, step), slice(width, None, step)) for step, width in shapes.tolist()]


@lru_cache(_FEW_POINTS)
def _all_windows(last_point: int) -> _Family:
    points = np.arange(last_point + 1, dtype=np.int16)
    lefts, rights = zip(*_families(_shapes(last_point)), strict=True)
    return np.concatenate([points[left] for left in lefts]), np.concatenate([points[each] for each in rights])


@lru_cache(_FEW_POINTS)
def _shapes(last_point: int) -> NDArray[np.intp]:
    """[shapes, 2]: the step and the width, in grid points, of each kind of window that fits."""
    shapes = []
    step, lengths = 1, _FIRST_LENGTHS
    while step * lengths[0] <= last_point:
        shapes += [(step, step * length) for length in lengths if step * length <= last_point]
        step, lengths = 2 * step, _LATER_LENGTHS
    return np.array(shapes)
