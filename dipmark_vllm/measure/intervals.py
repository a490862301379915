"""95% intervals, from resampling whole prompts with all of their replies.

Draws are a figure itself, and then its value in each resample.
"""

from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

_Z = NormalDist().inv_cdf(0.975)


def resample_weights(
    prompts: ArrayLike, resamples: int, size: int | None = None, seed: int = 0
) -> NDArray[np.int64]:
    """[1 + resamples, replies]: how often each reply is drawn, given the number of its prompt.

    A resample holds `size` prompts, or else as many as there are.
    """
    distinct, prompt_of = np.unique(prompts, return_inverse=True)
    return _counts(len(distinct), resamples, size or len(distinct), seed)[:, prompt_of]


def resampled_interval(draws: NDArray[np.float64]) -> tuple[float, float]:
    """Resamples that have no value are left out."""
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    return low, high


def widened(share: float, low: float, high: float, trials: float) -> tuple[float, float]:
    """At least Wilson's interval, because resamples of all hits or all misses never vary."""
    pull = _Z**2 / trials
    spread = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    wilson = np.clip((share + pull / 2 + np.array([-spread, spread])) / (1 + pull), 0, 1)
    return min(low, wilson[0]), max(high, wilson[1])


@lru_cache(maxsize=16)
def _counts(prompts: int, resamples: int, size: int, seed: int) -> NDArray[np.int64]:
    drawn = np.random.default_rng(seed).multinomial(size, np.full(prompts, 1 / prompts), resamples)
    return np.vstack([np.ones(prompts, int), drawn])
