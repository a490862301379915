"""What a page draws of a text's evidence: the curve, and each token's share of green."""

import numpy as np

from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.tokens import Tokens

_CURVE_POINTS = 400
_CURVE_STEP = 8  # the fewest tokens between two points of the curve
_CURVE_STEPS = 4  # that a point sums


def curve(tokens: Tokens, evidence: Evidence, row: int) -> list[tuple[int, float]]:
    """Offsets, each with the z-score of the tokens around it."""
    positions = evidence.statistic.positions
    first, end = positions.bounds[row : row + 2].tolist()
    step = max(_CURVE_STEP, (end - first) // _CURVE_POINTS)
    width = _CURVE_STEPS * step
    starts = np.arange(first, end - width + 1, step)
    excess, variances = evidence.excess(starts, starts + width)
    z_scores = (excess / np.sqrt(variances.clip(min=1e-9))).round(1).tolist()
    return list(zip(tokens.offsets(row, positions.places[starts + width // 2]), z_scores, strict=True))


def token_shares(tokens: Tokens, evidence: Evidence, row: int) -> list[tuple[int, int, float]]:
    """Each scored token's start, end and share of green, or under weights, the share that scores the same."""
    statistic, watermark = evidence.statistic, evidence.watermark
    scored = np.arange(*statistic.positions.bounds[row : row + 2])
    excess, _ = evidence.excess(scored, scored + 1)
    shares = watermark.green_chance + excess / statistic.unit / watermark.trials_per_token
    places = statistic.positions.places[scored]
    edges = tokens.offsets(row, np.column_stack([places, places + 1]).ravel())
    return list(zip(edges[::2], edges[1::2], shares.clip(0, 1).tolist(), strict=True))
