"""Figures and their intervals, from resampling whole prompts with all of their replies.

An interval is a 95% prediction for another run of as many prompts, so it has to cover the noise of
both runs. Resamples of half the size have that spread, as has Wilson's interval for half the trials.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from dipmark_vllm.measure.capacity.observation import LENGTHS, Observation
from dipmark_vllm.measure.intervals import resample_weights, resampled_interval, widened

Floats = NDArray[np.float64]
Unit = Literal["tokens", "words"]

UNITS: tuple[Unit, ...] = ("tokens", "words")
LEVELS = (50, 95)  # percent detected
AFTER = "detected_after_"  # the start of a figure's name, before that of an edit
FEWEST_PROMPTS = 5  # below this, a length has no rate and a figure has no interval
_RESAMPLES = 1000
_STRETCH = 9  # tokens: one, and the widest texture key


class Estimate(BaseModel):
    """None is a value that this run cannot give, such as a length beyond that of its replies."""

    value: float | None
    low: float | None = None
    high: float | None = None


class Rate(BaseModel):
    """The share detected among the replies that reach `length`, cut to it."""

    length: int
    replies: int
    value: float
    low: float
    high: float


def estimate(replies: Sequence[Observation]) -> tuple[dict[str, Estimate], dict[Unit, list[Rate]]]:
    """The named figures, and the detection rate by length."""
    prompts = len({reply.prompt for reply in replies})
    weights = _weights(replies, max(prompts // 2, 1))
    figures = {name: _interval(draws, prompts) for name, draws in _ratios(replies, weights).items()}
    # Re-tokenising is rare, and spoils a stretch of tokens at a time.
    stretches = max(sum(reply.keyed for reply in replies) // _STRETCH, 1)
    of_replies = ["replies_detected", *(name for name in figures if name.startswith(AFTER))]
    for name, trials in (dict.fromkeys(of_replies, prompts) | {"retokenising_loss": stretches}).items():
        share = figures[name]
        if share.value is not None and share.low is not None and share.high is not None:
            share.low, share.high = widened(np.clip(share.value, 0, 1), share.low, share.high, trials / 2)
    curves = {unit: _curve(replies, unit, weights) for unit in UNITS}
    for unit, curve in curves.items():
        band = np.array([[rate.value, rate.high, rate.low] for rate in curve]).reshape(-1, 3).T
        for level in LEVELS:
            value, low, high = map(_finite, _crossing(band, level / 100))
            figures[f"{unit}_for_{level}"] = Estimate(value=value, low=low, high=high)
    return figures, curves


def ratios(before: Sequence[Observation], after: Sequence[Observation]) -> dict[str, Estimate]:
    """Each figure after a change, over the same figure before it, with a 95% confidence interval."""
    runs = []
    for seed, replies in enumerate((before, after)):
        weights = _weights(replies, len({reply.prompt for reply in replies}), seed)
        draws = _ratios(replies, weights)
        for unit in UNITS:
            rates, _ = _rates(replies, unit, weights)
            draws |= {f"{unit}_for_{level}": _crossing(rates, level / 100) for level in LEVELS}
        runs.append(draws)
    prompts = min(len({reply.prompt for reply in replies}) for replies in (before, after))
    with np.errstate(all="ignore"):
        return {
            name: _interval(runs[1][name] / runs[0][name], prompts) for name in runs[0] if name in runs[1]
        }


def _weights(replies: Sequence[Observation], size: int, seed: int = 0) -> Floats:
    """[1 + resamples, replies]: how often each reply is drawn. The first row is the run itself."""
    return resample_weights([reply.prompt for reply in replies], _RESAMPLES, size, seed).astype(float)


def _ratios(replies: Sequence[Observation], weights: Floats) -> dict[str, Floats]:
    def total(name: str) -> Floats:
        return weights @ np.array([getattr(reply, name) for reply in replies], float)

    count, signal = weights.sum(1), total("signal")
    edits = [
        name for name in replies[0].detected_after if all(name in each.detected_after for each in replies)
    ]
    with np.errstate(all="ignore"):
        return {
            "tokens_per_reply": total("tokens") / count,
            "words_per_reply": total("words") / count,
            "entropy_per_token": total("entropy") / total("tokens"),
            "entropy_per_word": total("entropy") / total("words"),
            "repeated_texture_keys": total("repeated") / total("keyed"),
            "retokenising_loss": np.where(signal > 0, 1 - total("text_signal") / signal, np.nan),
            "replies_detected": total("detected") / count,
            **{
                AFTER + name: weights @ [each.detected_after[name] for each in replies] / count
                for name in edits
            },
        }


def _rates(replies: Sequence[Observation], unit: Unit, weights: Floats) -> tuple[Floats, list[list[int]]]:
    """[resamples, lengths] for the lengths that enough prompts reach, and those replies' prompts."""
    verdicts = [getattr(reply, f"detected_by_{unit}") for reply in replies]
    columns, prompts = [], []
    for index in range(len(LENGTHS)):
        reaching = [row for row, found in enumerate(verdicts) if len(found) > index]
        if len({replies[row].prompt for row in reaching}) < FEWEST_PROMPTS:
            break
        drawn = weights[:, reaching]
        with np.errstate(invalid="ignore"):
            columns.append(drawn @ [verdicts[row][index] for row in reaching] / drawn.sum(1))
        prompts.append([replies[row].prompt for row in reaching])
    return np.array(columns).reshape(-1, len(weights)).T, prompts


def _curve(replies: Sequence[Observation], unit: Unit, weights: Floats) -> list[Rate]:
    rates, reaching = _rates(replies, unit, weights)
    curve = []
    for length, draws, prompts in zip(LENGTHS, rates.T, reaching, strict=False):
        low, high = widened(draws[0], *resampled_interval(draws), len(set(prompts)) / 2)
        curve.append(Rate(length=length, replies=len(prompts), value=draws[0], low=low, high=high))
    return curve


def _crossing(rates: Floats, level: float) -> Floats:
    """For each row, the length at which the rate first reaches `level`, or NaN. Never extrapolated."""
    rates = np.nan_to_num(np.column_stack([np.zeros(len(rates)), rates]))
    lengths, rows = np.array([0, *LENGTHS]), np.arange(len(rates))
    at = (rates >= level).argmax(1)
    below, above = rates[rows, at - 1], rates[rows, at]
    with np.errstate(all="ignore"):
        length = lengths[at - 1] + (lengths[at] - lengths[at - 1]) * (level - below) / (above - below)
    return np.where(at > 0, length, np.nan)


def _interval(draws: Floats, prompts: int) -> Estimate:
    is_finite = np.isfinite(draws)
    if prompts < FEWEST_PROMPTS or is_finite[1:].sum() < 0.975 * _RESAMPLES:
        return Estimate(value=_finite(draws[0]))
    low, high = resampled_interval(np.where(is_finite, draws, np.nan))
    return Estimate(value=_finite(draws[0]), low=low, high=high)


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
