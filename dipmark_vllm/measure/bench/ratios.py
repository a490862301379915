"""One arm's speed over another's, and how far the rounds pin it down."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtrit

_USEFUL_WIDTH = math.log(1.1)  # about 5% either way


@dataclass(frozen=True)
class Ratio:
    """Over rounds, in each of which both arms ran."""

    median: float
    low: float
    high: float
    rounds: list[float]
    mean: float  # geometric, so that swapping the arms inverts it
    interval: tuple[float, float] | None  # 95%, of the mean; one round gives none
    too_wide: bool

    @classmethod
    def of(cls, rounds: list[float]) -> Self:
        logs = np.log(rounds)
        centre, margin = float(logs.mean()), math.inf
        interval = None
        if len(logs) > 1:
            margin = stdtrit(len(logs) - 1, 0.975) * logs.std(ddof=1) / math.sqrt(len(logs))
            interval = math.exp(centre - margin), math.exp(centre + margin)
        # A difference that is larger than its whole interval means something, however rough it is.
        too_wide = bool(2 * margin > max(_USEFUL_WIDTH, abs(centre)))
        median = float(np.median(rounds))
        return cls(median, min(rounds), max(rounds), rounds, math.exp(centre), interval, too_wide)
