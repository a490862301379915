"""The search for a marked stretch in a longer text. Lengths here count scored tokens.

The family of windows depends on nothing but the text's length, so a Bonferroni correction over it is valid.
"""

from collections.abc import Iterator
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
    shapes = np.array([*_shapes(sums.shape[1] - 1)]).reshape(-1, 2)

    peaks = np.empty((len(shapes), len(sums)))
    firsts = np.empty((len(shapes), len(sums)), np.intp)
    for number, (step, width) in enumerate(shapes.tolist()):
        z_scores = sums_at_ends[:, width::step] - sums[:, :-width:step]
        z_scores /= np.sqrt(variances[:, width::step] - variances[:, :-width:step] + _TINY)
        firsts[number] = z_scores.argmax(axis=1)
        peaks[number] = z_scores[rows, firsts[number]]

    steps, widths = shapes.T
    best = peaks.argmax(axis=0)
    starts = firsts[best, rows] * steps[best]
    tried = ((last_points[:, None] - widths) // steps + 1).clip(min=0).sum(axis=1)
    return Windows(starts * GRID, (starts + widths[best]) * GRID, tried, peaks[best, rows])


def _shapes(points: int) -> Iterator[tuple[int, int]]:
    """The step and the width, in grid points, of each kind of window that fits."""
    step, lengths = 1, _FIRST_LENGTHS
    while step * lengths[0] <= points:
        yield from ((step, step * length) for length in lengths if step * length <= points)
        step, lengths = 2 * step, _LATER_LENGTHS
