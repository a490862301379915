"""The paper's own detector, reported beside the verdict for `paper` keys."""

import math
from dataclasses import replace

import numpy as np

from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.result import PaperScore

SEPARATORS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def log_kl_bound(green_share: np.ndarray, scored: np.ndarray, chance: float) -> np.ndarray:
    """ln of the paper's bound, P(Φ ≥ t) ≤ exp(−n·KL(1 − γ + t ‖ 1 − γ)), which says nothing for t ≤ 0."""
    from scipy.special import rel_entr

    share = np.clip(green_share, chance, 1)
    return -scored * (rel_entr(share, chance) + rel_entr(1 - share, 1 - chance))


def paper_scores(evidence: Evidence) -> list[PaperScore]:
    """One for each text of a count. `best_gamma_log10_p` is corrected for the separators only."""
    count = evidence.statistic
    watermark = evidence.watermark
    scored = count.positions.counts

    def under(gamma: float) -> tuple[np.ndarray, np.ndarray]:
        """Each text's Φ and its ln p, with `gamma` as the separator."""
        found = Evidence(count, replace(watermark, gamma=gamma))
        return (found.totals - scored * (1 - gamma)) / scored.clip(min=1), found.log_p

    phi, _ = under(watermark.gamma)
    chance = watermark.green_chance
    log_bound = log_kl_bound(chance + phi, scored, chance)

    phis, log_ps = zip(*map(under, SEPARATORS), strict=True)
    best = np.argmin(log_ps, axis=0)
    best_log_p = best.choose(log_ps) + math.log(len(SEPARATORS))
    columns = (
        phi,
        np.exp(log_bound),
        log_bound / math.log(10),
        np.take(SEPARATORS, best),
        best.choose(phis),
        best_log_p / math.log(10),
    )
    return [PaperScore(*fields) for fields in np.column_stack(columns).tolist()]
