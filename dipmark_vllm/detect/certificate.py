"""The certified radius. docs/certificate.md has the proof."""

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
    safe = np.zeros_like(green)
    unsafe = green // cost + 1
    while len(open_ := np.flatnonzero(unsafe - safe > 1)):
        edits = (safe[open_] + unsafe[open_]) // 2
        log_p = log_binomial_tail(green[open_] - edits * cost, trials[open_], watermark.green_chance)
        survives = log_p <= log_threshold
        safe[open_[survives]] = edits[survives]
        unsafe[open_[~survives]] = edits[~survives]
    return safe
