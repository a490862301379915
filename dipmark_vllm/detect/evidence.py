"""One statistic under one key: scores, and a p-value for each text."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.count import Count
from dipmark_vllm.detect.passages import Span, Walk
from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.detect.statistic import Floats, Integers, Statistic
from dipmark_vllm.detect.windows import GRID, LONG_TEXT, WHOLE_TEXT_SHARE, Windows, best_windows
from dipmark_vllm.scheme import Watermark

_LONGEST_WALK = 1 << 21  # points; a longer text's passages are located in coarser steps


class Evidence:
    """Its arrays have one entry a text. `log_p` is corrected for the windows searched, and may pass 0."""

    def __init__(self, statistic: Statistic, watermark: Watermark, search: bool = True) -> None:
        self.statistic = statistic
        self.watermark = watermark
        self.scores = statistic.scores(watermark)
        chance = watermark.green_chance
        self._mean = watermark.trials_per_token * chance  # of one token's green count, and its variance
        self._variance = self._mean * (1 - chance)

        positions = statistic.positions
        starts, ends = positions.bounds[:-1], positions.bounds[1:]
        running = _running_sum(self.scores)
        self.totals = (running[ends] - running[starts]).astype(np.int64)
        sums, variances = self._centred(self.totals, starts, positions.counts)
        self.z_scores = sums / np.sqrt(variances.clip(min=1e-9))
        self.log_p = statistic.log_tail(watermark, self.totals, starts, ends)
        self._best_spans = np.column_stack([np.zeros_like(starts), positions.counts])
        if search:
            for rows in _long_texts_by_length(positions.counts):
                self._search(rows, running)

    def best_span(self, row: int) -> Span:
        """The scored tokens that gave a text its p-value."""
        return Span(*self._best_spans[row].tolist())

    def walk(self, row: int) -> Walk:
        first, end = self.statistic.positions.bounds[row : row + 2].tolist()
        stride = 1 + (end - first) // _LONGEST_WALK
        lengths = np.arange(0, end - first + 1, stride)
        totals = _running_sum(self.scores[first:end])[::stride]
        return Walk(*self._centred(totals, np.array(first), lengths), stride)

    def green_shares(self, row: int) -> Floats:
        """Each token's share of green outcomes, or under weights, the share that would score the same."""
        first, end = self.statistic.positions.bounds[row : row + 2].tolist()
        places = np.arange(first, end)
        excess, _ = self._centred(self.scores[first:end], places, np.ones_like(places))
        shares = (excess / self.statistic.unit + self._mean) / self.watermark.trials_per_token
        return shares.clip(0, 1)

    def _centred(self, totals: Integers, starts: Integers, lengths: Integers) -> tuple[Floats, Floats]:
        """The spans' totals less their means, and their variances, under no mark."""
        weights, squares = self.statistic.weights(starts, lengths)
        return totals - np.multiply(self._mean, weights), np.multiply(self._variance, squares)

    def _search(self, rows: NDArray[np.intp], running: Integers) -> None:
        firsts = self.statistic.positions.bounds[rows]
        windows = self._best_windows(firsts, self.statistic.positions.counts[rows], running)
        starts, ends = firsts + windows.starts, firsts + windows.ends
        log_p = self.statistic.log_tail(self.watermark, running[ends] - running[starts], starts, ends)
        log_p += np.log(windows.tried / (1 - WHOLE_TEXT_SHARE))

        self.log_p[rows] -= math.log(WHOLE_TEXT_SHARE)
        is_better = log_p < self.log_p[rows]
        self.log_p[rows[is_better]] = log_p[is_better]
        self._best_spans[rows[is_better]] = np.column_stack([windows.starts, windows.ends])[is_better]

    def _best_windows(self, firsts: Integers, counts: NDArray[np.intp], running: Integers) -> Windows:
        points = np.arange(0, counts.max() + 1, GRID)[None, :]
        # A shorter text's row runs on into its neighbour, and `best_windows` never looks that far.
        totals = running.take(firsts[:, None] + points, mode="clip") - running[firsts, None]
        return best_windows(*self._centred(totals, firsts[:, None], points), counts)


def count_evidence(
    watermark: Watermark, texts: Sequence[NDArray[np.integer]], search: bool = False
) -> Evidence:
    """The green count of texts that are already token ids."""
    ids = np.concatenate([np.empty(0, np.uint32), *texts], dtype=np.uint32, casting="unsafe")
    starts = np.cumsum([0, *map(len, texts)])
    return Evidence(Count(Positions(ids, watermark.window, starts)), watermark, search)


def _running_sum(scores: Integers) -> Integers:
    """From 0, so it has one entry more. A count's fits half the memory."""
    fits_32_bits = scores.dtype == np.uint8 and len(scores) < 2**26
    running: Integers = np.zeros(len(scores) + 1, np.int32 if fits_32_bits else np.int64)
    running[1:] = scores
    return np.cumsum(running, out=running)


def _long_texts_by_length(counts: NDArray[np.intp]) -> Iterator[NDArray[np.intp]]:
    """The rows to search, in groups whose lengths differ by less than a factor of two."""
    rows = np.flatnonzero(counts >= LONG_TEXT)
    octaves = np.log2(counts[rows] / LONG_TEXT).astype(int)
    for octave in set(octaves.tolist()):
        yield rows[octaves == octave]
