"""Which sentences carry the mark. This decides no verdict, so it may look at the key's evidence freely.

Nobody knows how strong the mark is, or whether its sentences stand together. So each sentence's chance is
averaged over many guesses at both, by how well each guess explains the whole text.
"""

import math
from functools import cache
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
_CHANCES_AT_A_TIME = 1 << 19  # sentences times guesses


def marked_sentences(
    excess: Floats, variances: Floats, tokens: np.ndarray, style: Floats | None
) -> np.ndarray:
    """Each argument has one entry a sentence. Style can veto a sentence, and never picks one by itself."""
    z_scores = excess / np.sqrt(np.maximum(variances, 1e-9))
    worth = variances / max(variances.sum(), 1e-9) * tokens.sum()  # in average tokens
    chances, woven = _chances(z_scores, worth, np.zeros(len(tokens)))
    if style is None:
        return _surest(chances, tokens, _RIGHT + woven * (_RIGHT_IF_WOVEN - _RIGHT))
    with_style, _ = _chances(z_scores, worth, style)
    return _surest(with_style * (chances >= _SUPPORT), tokens, _RIGHT_WITH_STYLE)


def _surest(chances: Floats, tokens: np.ndarray, right: float) -> np.ndarray:
    """The likeliest sentences, as many as keep the expected share of right highlights."""
    order = np.argsort(-chances, kind="stable")
    to_spare = np.cumsum((chances[order] - right) * (tokens[order] + 1))
    is_shown = np.zeros(len(chances), bool)
    is_shown[order[to_spare >= 0]] = True
    return is_shown & (chances >= _LIKELY)


def _log_ratios(z_scores: Floats, worth: Floats, strengths: Floats) -> Floats:
    """[sentences, strengths]: ln of the likelihood of "marked so strongly" over that of "unmarked"."""
    found, expected = z_scores[:, None], np.sqrt(worth)[:, None] * strengths
    spread = 1 + (_UNEVENNESS * expected) ** 2
    return (found**2 - (found - expected) ** 2 / spread - np.log(spread)) / 2


def _chances(z_scores: Floats, worth: Floats, style: Floats) -> tuple[Floats, float]:
    """That each sentence is marked, and that marked sentences are woven among others.

    A long text takes a few guesses at a time, which bounds its memory.
    """
    guesses = _guesses()
    at_a_time = max(_CHANCES_AT_A_TIME // max(len(z_scores), 1), 1)
    chances, woven, log_total = np.zeros(len(z_scores)), 0.0, -np.inf
    for first in range(0, len(guesses), at_a_time):
        enter, leave, density, strength, log_prior = guesses[first : first + at_a_time].T
        log_ratios = _log_ratios(z_scores, worth, strength) + style[:, None]
        marked = density * np.exp(log_ratios.clip(-SUREST, SUREST))
        either = marked + (1 - density)
        in_a_stretch, log_likelihoods = chain(np.log(either), enter, leave)

        log_weights = log_likelihoods + log_prior
        log_earlier, log_total = log_total, np.logaddexp.reduce(log_weights, initial=log_total)
        earlier, weights = math.exp(log_earlier - log_total), np.exp(log_weights - log_total)
        chances = earlier * chances + (in_a_stretch * marked / either) @ weights
        woven = earlier * woven + weights[density < 1].sum()
    return chances, woven


@cache
def _guesses() -> Floats:
    """[guesses, 5]: each layout's three chances with each strength, and ln of the prior of the two."""
    enter, leave, density, prior = np.repeat(_LAYOUTS, len(_STRENGTHS), axis=0).T
    strength = np.tile(_STRENGTHS, len(_LAYOUTS))
    unusualness = np.log(strength / _USUAL_STRENGTH) / _STRENGTH_SPREAD
    log_prior = np.log(prior) - 4 * np.log1p(unusualness**2 / 7)  # Student's t
    return np.column_stack([enter, leave, density, strength, log_prior])
