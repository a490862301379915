"""The paper's own detector, reported beside the verdict for `paper` keys."""

import math
from dataclasses import replace

import numpy as np

from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.result import PaperScore
from dipmark_vllm.scheme import log_binomial_tail

SEPARATORS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def paper_scores(evidence: Evidence) -> list[PaperScore]:
    """One for each text. `best_gamma_log10_p` is corrected for the separators only."""
    from scipy.special import rel_entr

    def green_at(gamma: float) -> np.ndarray:
        is_green = replace(evidence.watermark, gamma=gamma).green(evidence.h)
        return np.diff(np.concatenate([[0], np.cumsum(is_green, dtype=np.int64)])[evidence.bounds])

    n, chance = evidence.scored, evidence.watermark.green_chance
    share = np.where(n > 0, evidence.green / n.clip(1), chance)
    # P(Φ ≥ t) ≤ exp(−n·KL(1 − γ + t ‖ 1 − γ)), which says nothing for t ≤ 0.
    log_bound = np.where(share > chance, -n * (rel_entr(share, chance) + rel_entr(1 - share, 1 - chance)), 0)

    green = np.array([green_at(gamma) for gamma in SEPARATORS])
    log_p = np.array([log_binomial_tail(g, n, 1 - gamma) for g, gamma in zip(green, SEPARATORS, strict=True)])
    best = log_p.argmin(axis=0)
    gamma = np.take(SEPARATORS, best)
    columns = (
        share - chance,
        np.exp(log_bound),
        log_bound / math.log(10),
        gamma,
        (best.choose(green) - n * (1 - gamma)) / n.clip(1),
        (best.choose(log_p) + math.log(len(SEPARATORS))) / math.log(10),
    )
    return [PaperScore(*fields) for fields in np.column_stack(columns).tolist()]
