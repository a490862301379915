"""What a statistic is: a weighted sum of green counts, whose weights know nothing of the key."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.positions import Places, Positions
from dipmark_vllm.detect.result import Method
from dipmark_vllm.detect.texts import Ids
from dipmark_vllm.scheme import Watermark
from dipmark_vllm.scheme.siphash import BLOCK, Words, message_words, siphash

Floats = NDArray[np.float64]
Integers = NDArray[np.integer]

_MOST_KEPT = 1 << 20  # messages that are worth their memory, to spare the next key building them


class Statistic(ABC):
    """It is built once for some texts, and then scores them under any number of keys.

    Its methods count in scored tokens, so `starts` and `ends` are indices into `positions.places`.
    """

    method: Method
    unit = 1  # the weight of a token that counts in full

    def __init__(self, positions: Positions) -> None:
        self.positions = positions

    @abstractmethod
    def scores(self, watermark: Watermark) -> Integers:
        """Each scored token's term of the sum."""

    @abstractmethod
    def weights(self, starts: Integers, lengths: Integers) -> tuple[Integers, Integers]:
        """The sum of the weights in each span, and the sum of their squares."""

    @abstractmethod
    def log_tail(self, watermark: Watermark, totals: Integers, starts: Integers, ends: Integers) -> Floats:
        """ln of the chance, over keys, that each span's scores sum to its total or more."""


class Candidates:
    """Tokens to be hashed after the texture keys at `places`. By default they are the text's own."""

    def __init__(self, positions: Positions, places: Places, tokens: Ids | None = None) -> None:
        self._ids = positions.ids
        self._window = positions.window
        self._places = places
        self._tokens = tokens
        self._kept = list(self._build()) if len(places) <= _MOST_KEPT else None

    def green(self, watermark: Watermark) -> NDArray[np.uint8]:
        green = np.empty(len(self._places), np.uint8)
        blocks: Iterable[Words] = self._kept or self._build()
        for number, words in enumerate(blocks):
            green[number * BLOCK : (number + 1) * BLOCK] = watermark.green(siphash(watermark.secret, words))
        return green

    def _build(self) -> Iterator[Words]:
        for first in range(0, len(self._places), BLOCK):
            block = slice(first, first + BLOCK)
            oldest = np.subtract(self._places[block], self._window, dtype=np.intp)
            texture_key = [self._ids[place:].take(oldest) for place in range(self._window)]
            tokens = self._ids[self._window :].take(oldest) if self._tokens is None else self._tokens[block]
            yield message_words([*texture_key, tokens])
