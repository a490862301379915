"""A statistic is a weighted sum of green counts, whose weights know nothing of the key."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.positions import Places, Positions
from dipmark_vllm.detect.texts import Ids
from dipmark_vllm.detect.weighted_tail import log_weighted_tails
from dipmark_vllm.scheme import Watermark, log_binomial_tail
from dipmark_vllm.scheme.siphash import BLOCK, Words, message_words, siphash

Floats = NDArray[np.float64]
Integers = NDArray[np.integer]
Greens = NDArray[np.uint8]

_MOST_KEPT = 1 << 20  # messages that are worth their memory, to spare the next key building them
_limits = cache(np.iinfo)


class Candidates:
    """The tokens to be hashed. By default they are the scored tokens themselves.

    Otherwise `tokens[i]` is hashed after the texture key of the scored token `rows[i]`, and `rows` ascend.
    """

    def __init__(self, positions: Positions, rows: Places | None = None, tokens: Ids | None = None) -> None:
        self.positions = positions
        self._places = positions.places if rows is None else positions.places[rows]
        self._tokens = tokens
        self._firsts = None if rows is None else rows.searchsorted(np.arange(len(positions.places) + 1))
        self._kept = list(self._messages()) if len(self._places) <= _MOST_KEPT else None

    def green(self, watermark: Watermark) -> Greens:
        green = np.empty(len(self._places), np.uint8)
        blocks: Iterable[Words] = self._kept or self._messages()
        for number, words in enumerate(blocks):
            green[number * BLOCK : (number + 1) * BLOCK] = watermark.green(siphash(watermark.secret, words))
        return green

    def first_of(self, scored: Integers) -> Integers:
        """Where the candidates of these scored tokens begin."""
        return scored if self._firsts is None else self._firsts[scored]

    def running_sum(self, values: Integers) -> Integers:
        """The sum of the candidates' values before each scored token, and then of all."""
        fits_32_bits = len(values) * _limits(values.dtype).max < 2**31
        running: Integers = np.zeros(len(values) + 1, np.int32 if fits_32_bits else np.int64)
        running[1:] = values
        running.cumsum(out=running)
        return running if self._firsts is None else running[self._firsts]

    def _messages(self) -> Iterator[Words]:
        ids, window = self.positions.ids, self.positions.window
        for first in range(0, len(self._places), BLOCK):
            block = slice(first, first + BLOCK)
            oldest = np.subtract(self._places[block], window, dtype=np.intp)
            texture_key = [ids[place:].take(oldest) for place in range(window)]
            tokens = ids[window:].take(oldest) if self._tokens is None else self._tokens[block]
            yield message_words([*texture_key, tokens])


class Statistic(ABC):
    """It is built once for some texts, and then scores them under any number of keys.

    Its methods count in scored tokens, so `starts` and `ends` are indices into `positions.places`.
    """

    unit = 1  # the weight of a token that counts in full

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.positions = candidates.positions

    @abstractmethod
    def running_score(self, green: Greens) -> Integers:
        """The sum of the scores before each scored token, and then of all."""

    @abstractmethod
    def weights(self, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        """The sum of the weights in each span, and the sum of their squares."""

    @abstractmethod
    def log_tail(self, watermark: Watermark, totals: Integers, starts: Integers, ends: Integers) -> Floats:
        """ln of the chance, over keys, that each span's scores sum to its total or more."""


class Count(Statistic):
    """The statistic of docs/format.md: the number of green outcomes, with every token weighted alike."""

    def running_score(self, green: Greens) -> Integers:
        return self.candidates.running_sum(green)

    def weights(self, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        lengths = ends - starts
        return lengths, lengths

    def log_tail(self, watermark: Watermark, totals: Integers, starts: Integers, ends: Integers) -> Floats:
        trials = (ends - starts) * watermark.trials_per_token
        return log_binomial_tail(totals, trials, watermark.green_chance)


class Weighted(Statistic):
    """Each candidate has a whole number as its weight, so that the sum has an exact distribution."""

    def __init__(self, candidates: Candidates, weights: NDArray[np.int8], unit: int) -> None:
        super().__init__(candidates)
        self.unit = unit
        self._weights = weights

    def running_score(self, green: Greens) -> Integers:
        return self.candidates.running_sum(np.multiply(self._weights, green, dtype=np.int16))

    def weights(self, starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
        weights, squares = self._running_weights
        return weights[ends] - weights[starts], squares[ends] - squares[starts]

    def log_tail(self, watermark: Watermark, totals: Integers, starts: Integers, ends: Integers) -> Floats:
        lowest, highest = int(self._weights.min(initial=0)), int(self._weights.max(initial=1))
        levels = np.arange(lowest, highest + 1)
        level_numbers = self._weights - lowest
        spans = zip(*(self.candidates.first_of(edges).tolist() for edges in (starts, ends)), strict=True)
        counts = [np.bincount(level_numbers[start:end], minlength=len(levels)) for start, end in spans]
        bits = np.array(counts).reshape(-1, len(levels)) * watermark.trials_per_token
        return log_weighted_tails(levels, bits, watermark.green_chance, totals)

    @cached_property
    def _running_weights(self) -> tuple[Integers, Integers]:
        squares = np.square(self._weights, dtype=np.int16)
        return self.candidates.running_sum(self._weights), self.candidates.running_sum(squares)
