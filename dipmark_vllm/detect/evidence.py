"""One statistic under one key: a score and a p-value for each text."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.detect.statistic import Candidates, Count, Floats, Greens, Integers, Statistic
from dipmark_vllm.detect.windows import GRID, LONG_TEXT, best_windows
from dipmark_vllm.scheme import Watermark


class Evidence:
    """Its arrays have one entry a text. `log_p` is corrected for the windows searched, and may pass 0.

    `window_share` of a long text's false-alarm rate goes to its windows, and the rest to the whole text.
    """

    def __init__(
        self, statistic: Statistic, watermark: Watermark, green: Greens | None = None, window_share: float = 0
    ) -> None:
        self.statistic = statistic
        self.watermark = watermark
        green = statistic.candidates.green(watermark) if green is None else green
        self._running = statistic.running_score(green)

        positions = statistic.positions
        starts, ends = positions.bounds[:-1], positions.bounds[1:]
        self.totals = self._totals(starts, ends)
        excess, variances = self.excess(starts, ends)
        self.z_scores = excess / np.sqrt(np.maximum(variances, 1e-9))
        self.log_p = statistic.log_tail(watermark, self.totals, starts, ends)
        if window_share:
            for rows in _long_texts_by_length(positions.counts):
                self._search(rows, window_share)

    def excess(self, starts: Integers, ends: Integers) -> tuple[Floats, Floats]:
        """The scores of spans of scored tokens less their means, and their variances, under no mark."""
        chance = self.watermark.green_chance
        mean = self.watermark.trials_per_token * chance  # of one token's green count
        weights, squares = self.statistic.weights(starts, ends)
        return self._totals(starts, ends) - mean * weights, np.multiply(mean * (1 - chance), squares)

    def _totals(self, starts: Integers, ends: Integers) -> Integers:
        return np.subtract(self._running[ends], self._running[starts], dtype=np.int64)

    def _search(self, rows: NDArray[np.intp], share: float) -> None:
        positions = self.statistic.positions
        firsts, counts = positions.bounds[rows], positions.counts[rows]
        points = np.minimum(np.arange(0, counts.max() + 1, GRID), counts[:, None])
        windows = best_windows(*self.excess(firsts[:, None], firsts[:, None] + points), counts)
        self.log_p[rows] -= math.log1p(-share)

        # A window that chance would often beat cannot win. Leaving one out never lowers a p-value.
        stands_out = windows.z_scores > np.sqrt(2 * np.log(windows.tried))
        if stands_out.any():
            rows = rows[stands_out]
            starts, ends = (firsts + windows.starts)[stands_out], (firsts + windows.ends)[stands_out]
            log_p = self.statistic.log_tail(self.watermark, self._totals(starts, ends), starts, ends)
            self.log_p[rows] = np.minimum(self.log_p[rows], log_p + np.log(windows.tried[stands_out] / share))


def count_evidence(watermark: Watermark, texts: Sequence[NDArray[np.integer]]) -> Evidence:
    """The green count of texts that are already token ids."""
    ids = np.concatenate([np.empty(0, np.uint32), *texts], dtype=np.uint32, casting="unsafe")
    starts = np.cumsum([0, *map(len, texts)])
    return Evidence(Count(Candidates(Positions(ids, watermark.window, starts))), watermark)


def _long_texts_by_length(counts: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """The rows to search, in groups whose lengths differ by less than a factor of two."""
    (rows,) = (counts >= LONG_TEXT).nonzero()
    octaves = np.log2(counts[rows] / LONG_TEXT).astype(int)
    for octave in set(octaves.tolist()):
        yield rows[octaves == octave]
