"""Token ids to green counts and p-values under one key, for many texts at once."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.batch import Ids
from dipmark_vllm.detect.passages import LONG_TEXT, WHOLE_TEXT_SHARE, Span, Walk, best_window
from dipmark_vllm.scheme import Watermark, keyed_values, log_binomial_tail, scored_positions, texture_keys


class Evidence:
    """Arrays with one entry a text. `log_p` is corrected for the spans searched, and may pass 0."""

    def __init__(self, watermark: Watermark, texts: Sequence[Ids], search: bool = True) -> None:
        self.watermark = watermark
        window, chance, per_token = watermark.window, watermark.green_chance, watermark.trials_per_token
        ids = np.concatenate([np.empty(0, np.uint32), *texts])
        self._starts = np.cumsum([0, *map(len, texts)])
        self._positions = scored_positions(ids, window, self._starts)
        self.bounds = np.searchsorted(self._positions, self._starts)  # of each text among the scored tokens
        self.h = keyed_values(watermark.secret, texture_keys(ids, window), ids[window:])[
            self._positions - window
        ]
        self._green_before = np.concatenate([[0], np.cumsum(watermark.green(self.h), dtype=np.int64)])
        self._deviation = math.sqrt(per_token * chance * (1 - chance))  # of one token's green count

        self.scored = np.diff(self.bounds)
        self.unscored = np.diff(self._starts) - self.scored
        self.green = np.diff(self._green_before[self.bounds])
        self.trials = self.scored * per_token
        self.z_score = (self.green - self.trials * chance) / (self._deviation * np.sqrt(self.scored.clip(1)))
        self.log_p = log_binomial_tail(self.green, self.trials, chance)
        self._best_spans = np.column_stack([np.zeros_like(self.scored), self.scored])
        if search and len(long := np.flatnonzero(self.scored >= LONG_TEXT)):
            self._search(long)

    def _search(self, texts: NDArray[np.intp]) -> None:
        start, end, windows = np.array([best_window(self.walk(text)) for text in texts.tolist()]).T
        first = self.bounds[texts]
        green = self._green_before[first + end] - self._green_before[first + start]
        log_p = log_binomial_tail(
            green, (end - start) * self.watermark.trials_per_token, self.watermark.green_chance
        )
        log_p += np.log(windows / (1 - WHOLE_TEXT_SHARE))
        self.log_p[texts] -= math.log(WHOLE_TEXT_SHARE)
        better = log_p < self.log_p[texts]
        self.log_p[texts[better]] = log_p[better]
        self._best_spans[texts[better]] = np.column_stack([start, end])[better]

    def walk(self, text: int) -> Walk:
        """The running sum of a text's z-scores."""
        green = self._green_before[self.bounds[text] : self.bounds[text + 1] + 1]
        return (green - green[0] - self._expected_before[: len(green)]) / self._deviation

    def best_span(self, text: int) -> Span:
        """The scored tokens that gave a text its p-value."""
        start, end = self._best_spans[text].tolist()
        return start, end

    def positions(self, text: int) -> NDArray[np.intp]:
        """Where a text's scored tokens are among all its tokens."""
        return self._positions[self.bounds[text] : self.bounds[text + 1]] - self._starts[text]

    def green_shares(self, text: int) -> NDArray[np.float64]:
        green = self._green_before[self.bounds[text] : self.bounds[text + 1] + 1]
        return np.diff(green) / self.watermark.trials_per_token

    @cached_property
    def _expected_before(self) -> NDArray[np.float64]:
        per_token = self.watermark.trials_per_token * self.watermark.green_chance
        return np.arange(self.scored.max() + 1) * per_token
