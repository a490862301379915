"""The distribution that a request would sample from without the mark, and a draw from it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Sampling:
    """A request's settings, applied in vLLM's order. A `top_k` below 1 keeps every token."""

    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def distribution(self, logits: NDArray[np.floating]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The surviving token ids, ascending, and their probabilities.

        A tie on a cut goes to the lowest ids. NaN counts as −inf, and +inf as the highest finite
        logit. A row without any possible token gives empty arrays.
        """
        tokens = np.flatnonzero(logits > -np.inf)
        if not len(tokens):
            return tokens, np.empty(0)
        x = np.minimum(logits[tokens], np.finfo(np.float32).max, dtype=np.float64)
        mass = np.exp((x - x.max()) / self.temperature)  # the likeliest token has 1
        count = int(np.count_nonzero(mass >= self.min_p))
        if self.top_k > 0:
            count = min(count, self.top_k)
        if count < len(tokens) or self.top_p < 1:
            kept = self._survivors(mass, count)
            tokens, mass = tokens[kept], mass[kept]
        return tokens, mass / mass.sum()

    def _survivors(self, mass: NDArray[np.float64], count: int) -> NDArray[np.bool_]:
        """The tokens that top-p keeps of the `count` likeliest."""
        descending = np.sort(mass)[::-1][:count]
        if self.top_p < 1:
            cumulative = np.cumsum(descending)
            count = int(np.searchsorted(cumulative, self.top_p * cumulative[-1])) + 1
        cut = descending[count - 1]
        kept = mass > cut
        tied = np.flatnonzero(mass == cut)
        kept[tied[: count - kept.sum()]] = True
        return kept


def draw(tokens: NDArray[np.integer], p: NDArray[np.float64], uniform: float) -> int:
    """The token on which `uniform`, in [0, 1), falls."""
    cumulative = np.cumsum(p)
    return int(tokens[np.searchsorted(cumulative, uniform * cumulative[-1], side="right")])
