"""Detection with a language model's help: ours, by the product's own code, and Gumbel's, as the rival."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import special
from vllm.v1.watermarking import PhiloxPRF

from benchmarks.evaluation.arms import ARMS, Floats
from benchmarks.evaluation.estimators import chained_median
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.studies import SMALL
from dipmark_vllm.detect import Detection, Detector
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.model_weights import weighted_candidates
from dipmark_vllm.detect.scoring import COUNT_SHARE, COUNT_WINDOWS_SHARE, STYLE_SHARE, WINDOWS_SHARE
from dipmark_vllm.detect.windows import LONG_TEXT
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.models import LanguageModel, Predictions
from dipmark_vllm.scheme import scored_positions

Edit = Callable[[Reply], list[int]]

# A candidate's score from its keyed uniform, with that score's mean, variance and third cumulant.
GUMBEL_SCORES: dict[str, tuple[Callable[[Floats], Floats], float, float, float]] = {
    "exponential": (lambda u: -np.log1p(-u), 1.0, 1.0, 2.0),
    "Gumbel": (lambda u: -np.log(-np.log(u)), np.euler_gamma, np.pi**2 / 6, 2 * special.zeta(3)),
    "normal": (special.ndtri, 0.0, 1.0, 0.0),
}


def read(
    model: LanguageModel, replies: Sequence[Reply], edit: Edit | None
) -> list[tuple[np.ndarray, Predictions]]:
    texts = [np.array(edit(reply) if edit else reply.ids, np.uint32) for reply in replies]
    return list(zip(texts, model.read(texts, [None] * len(texts)), strict=True))


def detector(key: int, model: LanguageModel | None) -> Detector:
    return Detector((DetectorKey("key", ARMS["layered"].watermark(key), load_tokenizer(SMALL), model=model),))


def layered_terms(key: int, ids: Sequence[int], model: LanguageModel | None) -> Floats:
    """[6, tokens]: the excess and the variance of the weighted score, of the styled one and of the count."""
    comparison = next(detector(key, model).batch([ids]).comparisons())
    scoring = comparison.scoring
    scored = np.arange(len(scoring.positions.places))
    terms = np.zeros((3, 2, len(ids)))
    for row, statistic in zip(terms, (scoring.weighted, scoring.styled, scoring.count), strict=True):
        if statistic is not None:
            evidence = Evidence(statistic, comparison.key.watermark)
            row[:, scoring.positions.places] = evidence.excess(scored, scored + 1)
    return terms.reshape(6, -1)


def normal_log_p(excess: Floats, variance: Floats) -> Floats:
    return special.log_ndtr(-excess / np.sqrt(np.maximum(variance, 1e-9)))


def layered_log_p(*sums: Floats) -> Floats:
    """With the detector's shares. The normal tail stands in for its exact one, as millions are needed."""
    weighted, styled, count = sums[:2], sums[2:4], sums[4:]
    is_long = count[1] >= LONG_TEXT * ARMS["layered"].chance / 2  # the count's variance gives the length
    has_model = np.any(styled[1] > 0)
    share_left = 1 - COUNT_SHARE - (STYLE_SHARE + COUNT_WINDOWS_SHARE) * has_model - WINDOWS_SHARE * is_long
    tried = (
        (weighted, share_left),
        (styled, STYLE_SHARE),
        (count, COUNT_SHARE),
    )
    return np.min([normal_log_p(*pair) - np.log(share) for pair, share in tried], axis=0)


def layered_tokens(model: LanguageModel | None, replies: Sequence[Reply], edit: Edit | None = None) -> Floats:
    terms = [layered_terms(reply.key, edit(reply) if edit else reply.ids, model) for reply in replies]
    return chained_median(replies, terms, layered_log_p)


def gumbel_terms(key: int, ids: np.ndarray, predictions: Predictions, score: str) -> Floats:
    """[3, tokens]: our weights on Gumbel's keyed values, and that sum's second and third cumulants."""
    arm = ARMS["gumbel"]
    padded = np.concatenate([np.full(arm.window, -1), ids.astype(np.int64)])
    places = scored_positions(padded, arm.window)
    terms = np.zeros((3, len(ids)))
    if not len(places):
        return terms
    with_padding = Predictions.joined([Predictions.certain(arm.window), predictions])
    candidates, weights = weighted_candidates(padded, places, arm.window, with_padding)
    contexts = padded[places[:, None] - np.arange(arm.window, 0, -1)]
    uniforms = (
        PhiloxPRF(arm.key(key)).uniform(torch.tensor(contexts), torch.tensor(candidates)).double().numpy()
    )
    scorer, mean, variance, skew = GUMBEL_SCORES[score]
    excess = scorer(uniforms.clip(1e-9, 1 - 1e-9)) - mean
    sums = (weights * excess).sum(1), variance * (weights**2).sum(1), skew * (weights**3).sum(1)
    terms[:, places - arm.window] = sums
    return terms


def gumbel_log_p(score: Floats, variance: Floats, third: Floats) -> Floats:
    """A gamma tail with the same three cumulants. It pays for no second statistic and no search."""
    variance = variance.clip(min=1e-9)
    skewness = (third / variance**1.5).clip(min=1e-2)
    shape = 4 / skewness**2
    point = shape + score / np.sqrt(variance) * np.sqrt(shape)
    return np.log(special.gammaincc(shape, point.clip(min=0)).clip(min=1e-300))


def gumbel_tokens(model: LanguageModel, replies: Sequence[Reply], edit: Edit | None = None) -> Floats:
    """The best of the scores, chosen on these very replies, which favours the rival."""
    texts = list(zip(replies, read(model, replies, edit), strict=True))
    by_score = ([gumbel_terms(reply.key, *text, score) for reply, text in texts] for score in GUMBEL_SCORES)
    return min(
        (chained_median(replies, terms, gumbel_log_p) for terms in by_score), key=lambda draws: draws[0]
    )


def detections(model: LanguageModel | None, replies: Sequence[Reply]) -> list[Detection]:
    """What `dipmark detect` says of each whole reply's text."""
    tokenizer = load_tokenizer(SMALL)
    return [detector(reply.key, model).detect(tokenizer.decode(reply.ids)) for reply in replies]
