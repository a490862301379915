"""The statistics that are tried on one reading, and the share of the false-alarm rate that each gets."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect import model_weights, text_weights
from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.detect.statistic import Candidates, Count, Floats, Weighted
from dipmark_vllm.detect.style import Style
from dipmark_vllm.detect.tokens import Tokens
from dipmark_vllm.models import Predictions
from dipmark_vllm.scheme import Watermark

COUNT_SHARE = 0.1  # poor weights must not hide a strong mark, and the certificate rests on the count
STYLE_SHARE = 0.5  # with a model, for the sentences that read like a sampler's
COUNT_WINDOWS_SHARE = 0.025  # with a model, which must not hide a strong passage either
WINDOWS_SHARE = 0.225  # in a long text; the whole text's weighted score gets all that is left


class Scores(NamedTuple):
    """What one key finds. The arrays have one entry a text."""

    counted: Evidence
    weighted: Evidence
    log_p: Floats  # of the best statistic, corrected for its share
    z_scores: Floats
    is_by_count: NDArray[np.bool_]


class Scoring:
    """It is built without any secret, and then serves every key with this window and model."""

    def __init__(self, tokens: Tokens, positions: Positions, predictions: Predictions | None) -> None:
        self.tokens = tokens
        self.positions = positions
        self.count = Count(Candidates(positions))
        self.style = None if predictions is None else Style(tokens, predictions)
        self.styled: Weighted | None = None
        if predictions is None or self.style is None:
            weights = text_weights.text_weights(tokens.ids, tokens.kinds, tokens.part_starts)
            self.weighted = Weighted(self.count.candidates, weights[positions.places], text_weights.LEVELS)
        else:
            trust = self.style.trust(positions)
            self.weighted, self.styled = model_weights.statistics(positions, predictions, trust)

    def scores(self, watermark: Watermark, search: bool) -> Scores:
        green = self.count.candidates.green(watermark)
        count_windows_share = COUNT_WINDOWS_SHARE if search and self.styled is not None else 0
        count_share = COUNT_SHARE + count_windows_share
        count = Evidence(self.count, watermark, green, count_windows_share / count_share)
        tried = [(count, count_share)]
        if self.styled is not None:
            green = self.styled.candidates.green(watermark)
            tried.append((Evidence(self.styled, watermark, green), STYLE_SHARE))

        share_left = 1 - sum(share for _, share in tried)
        weighted = Evidence(self.weighted, watermark, green, WINDOWS_SHARE / share_left if search else 0)
        tried.append((weighted, share_left))

        log_ps = [evidence.log_p - math.log(share) for evidence, share in tried]
        best = np.array(log_ps).argmin(axis=0)
        z_scores = best.choose([evidence.z_scores for evidence, _ in tried])
        return Scores(count, weighted, best.choose(log_ps), z_scores, best == 0)
