"""Which sentences carry the mark. This decides no verdict, so it may look at the key's evidence freely.

Nobody knows how strong the mark is, or whether its sentences stand together. So each sentence's chance is
averaged over many guesses at both, by how well each guess explains the whole text.
"""

from typing import NamedTuple

import numpy as np

from dipmark_vllm.detect.sentences import SUREST, Floats, chain


class _Layout(NamedTuple):
    """A guess at how marked sentences lie: in stretches, of which they make up some share."""

    enter: float  # the chance that a stretch begins at a sentence
    leave: float
    density: float
    prior: float


_LAYOUTS = [
    _Layout(0.02, 0.08, density=1.0, prior=0.4),  # pasted
    _Layout(0.1, 0.01, density=1.0, prior=0.2),  # nearly all of the text
    _Layout(0.03, 0.05, density=0.5, prior=0.25),  # woven in
]
_STRENGTHS = np.geomspace(0.06, 2.5, 16)  # the z-score of one marked token
_USUAL_STRENGTH = 0.6
_STRENGTH_SPREAD = 0.25  # of its logarithm
_UNEVENNESS = 0.2  # of the strength, from one marked sentence to another
_LIKELY = 0.6  # no sentence with a lower chance is shown
_SUPPORT = 0.5  # nor is one with a lower chance by the key alone, whatever its style
# The share of highlighted tokens that must be expected to be right. Woven sentences are found mostly
# when their neighbours are lucky, so by the key alone more is asked of them.
_RIGHT, _RIGHT_IF_WOVEN, _RIGHT_WITH_STYLE = 0.93, 0.99, 0.96


def marked_sentences(
    excess: Floats, variances: Floats, tokens: np.ndarray, style: Floats | None
) -> np.ndarray:
    """Each argument has one entry a sentence. Style can veto a sentence, and never picks one by itself."""
    by_key = _log_ratios(excess, variances, tokens)
    chances, woven = _chances(by_key)
    if style is None:
        return _surest(chances, tokens, _RIGHT + woven * (_RIGHT_IF_WOVEN - _RIGHT))
    with_style, _ = _chances(by_key + style[:, None])
    return _surest(with_style * (chances >= _SUPPORT), tokens, _RIGHT_WITH_STYLE)


def _surest(chances: Floats, tokens: np.ndarray, right: float) -> np.ndarray:
    """The likeliest sentences, as many as keep the expected share of right highlights."""
    order = np.argsort(-chances, kind="stable")
    to_spare = np.cumsum((chances[order] - right) * (tokens[order] + 1))
    is_shown = np.zeros(len(chances), bool)
    is_shown[order[to_spare >= 0]] = True
    return is_shown & (chances >= _LIKELY)


def _log_ratios(excess: Floats, variances: Floats, tokens: np.ndarray) -> Floats:
    """[sentences, strengths]: ln of the likelihood of "marked so strongly" over that of "unmarked"."""
    z_scores = (excess / np.sqrt(variances.clip(min=1e-9)))[:, None]
    worth = variances / max(variances.sum(), 1e-9) * tokens.sum()  # in average tokens
    expected = np.sqrt(worth)[:, None] * _STRENGTHS
    spread = 1 + (_UNEVENNESS * expected) ** 2
    return (z_scores**2 - (z_scores - expected) ** 2 / spread - np.log(spread)) / 2


def _chances(log_ratios: Floats) -> tuple[Floats, float]:
    """That each sentence is marked, and that marked sentences are woven among others."""
    enter, leave, density, prior = np.repeat(_LAYOUTS, len(_STRENGTHS), axis=0).T
    marked = density * np.exp(np.tile(log_ratios.clip(-SUREST, SUREST), len(_LAYOUTS)))
    either = marked + (1 - density)
    in_a_stretch, log_likelihoods = chain(np.log(either), enter, leave)
    chances = in_a_stretch * marked / either
    unusualness = np.log(np.tile(_STRENGTHS, len(_LAYOUTS)) / _USUAL_STRENGTH) / _STRENGTH_SPREAD
    log_weights = log_likelihoods + np.log(prior) - 4 * np.log1p(unusualness**2 / 7)  # Student's t
    weights = np.exp(log_weights - log_weights.max())
    weights /= weights.sum()
    return chances @ weights, weights[density < 1].sum()
