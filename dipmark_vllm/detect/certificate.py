"""The certified radius. docs/statistics.md has the proof."""

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.scheme import Watermark, log_binomial_tail

Counts = NDArray[np.int64]


def green_at_risk(watermark: Watermark) -> int:
    """The most that one edit can cost: every outcome of 2·window + 1 texture keys."""
    return (2 * watermark.window + 1) * watermark.trials_per_token


def certified_edits(watermark: Watermark, green: Counts, trials: Counts, log_threshold: float) -> Counts:
    """How many token edits leave each whole text's binomial tail at or below the threshold, for certain."""
    cost = green_at_risk(watermark)
    # Bisection: the tail rises with the number of edits.
    safe = np.zeros_like(green)
    unsafe = green // cost + 1
    while len(undecided := np.flatnonzero(unsafe - safe > 1)):
        edits = (safe[undecided] + unsafe[undecided]) // 2
        log_p = log_binomial_tail(green[undecided] - edits * cost, trials[undecided], watermark.green_chance)
        survives = log_p <= log_threshold
        safe[undecided[survives]] = edits[survives]
        unsafe[undecided[~survives]] = edits[~survives]
    return safe
