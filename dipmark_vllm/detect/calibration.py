"""False alarms on human text: realised against declared, under the user's keys and under fresh ones.

A p-value is exact over the choice of key. One key can favour the phrases that a corpus keeps using.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, betaincinv

from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.detect.texts import batched
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.scheme import Watermark

T = TypeVar("T")

RATES = (1e-1, 1e-2, 1e-3, 1e-4)
_RISK = 0.05  # intervals and bounds have 95% confidence


@dataclass(frozen=True)
class Rate:
    alarms: int
    realised: float
    low: float
    high: float


@dataclass(frozen=True)
class Level:
    declared: float
    own: Rate
    fresh: Rate  # pooled over fresh keys
    worst_fresh: float  # the realised rate of the worst of them


@dataclass(frozen=True)
class Calibration:
    texts: int
    fresh_keys: int
    levels: list[Level]
    rate: float  # that was asked for
    texts_needed: int  # to confirm that rate even with no alarm
    enough_texts: bool  # otherwise the threshold is an extrapolation
    recommended_threshold: float


def calibrate(
    detector: Detector,
    texts: Iterable[T],
    rate: float | None = None,
    fresh_keys: int = 100,
    text_of: Callable[[T], Any] = lambda text: text,
    left_out: Callable[[T, DipmarkError], None] = lambda text, error: None,
) -> Calibration:
    """Run the whole detector, as configured, on `texts`. `left_out` hears of each that it cannot check."""
    rate = detector.threshold if rate is None else rate
    if not 0 < rate < 1:
        raise DipmarkError(f"The rate must be above 0 and below 1, not {rate}.")
    declared = sorted({*RATES, rate}, reverse=True)
    key_sets = [{}, *_fresh_key_sets(detector, fresh_keys)]  # the first is the detector's own
    own = [np.empty(0)]
    alarms = np.zeros((fresh_keys, len(declared)), int)
    for group in batched(texts, text_of, detector.batch_length):
        batch = detector.batch([text_of(text) for text in group])
        p_values = batch.p_values(detector.passage_search, key_sets)
        for number, error in sorted(batch.errors.items()):
            left_out(group[number], error)
        own.append(p_values[0])
        alarms += (p_values[1:, :, None] <= declared).sum(axis=1)
    p = np.sort(np.concatenate(own))
    if not len(p):
        raise DipmarkError("The corpus has no text that could be checked.")
    levels = []
    for level, by_key_set in zip(declared, alarms.T, strict=True):
        own_rate = _rate(np.array([(p <= level).sum()]), len(p))
        levels.append(Level(level, own_rate, _rate(by_key_set, len(p)), by_key_set.max().item() / len(p)))
    needed = math.ceil(math.log(_RISK) / math.log1p(-rate))
    threshold = _confirmed(p, rate) if len(p) >= needed else _extrapolated(p, rate, levels)
    return Calibration(len(p), fresh_keys, levels, rate, needed, len(p) >= needed, _rounded_down(threshold))


def split(text: str, size: int) -> Iterator[str]:
    """Pieces of `size` characters or up to half as many again, so that none is a stub."""
    count = max(round(len(text) / size), 1)
    return (text[len(text) * n // count : len(text) * (n + 1) // count] for n in range(count))


def _fresh_key_sets(detector: Detector, count: int) -> Iterator[dict[str, Watermark]]:
    rng = np.random.default_rng(0)
    for _ in range(count):
        yield {key.id: replace(key.watermark, secret=rng.bytes(16)) for key in detector.keys}


def _rate(alarms: NDArray[np.int64], texts: int) -> Rate:
    """A Clopper–Pearson interval from each key's alarms, widened as far as the keys differ beyond chance."""
    realised = float(alarms.mean() / texts)
    binomial_variance = texts * realised * (1 - realised)
    has_spread = len(alarms) > 1 and binomial_variance > 0
    clustering = max(alarms.var(ddof=1) / binomial_variance, 1) if has_spread else 1
    hits = alarms.sum() / clustering
    checks = len(alarms) * texts / clustering
    low = betaincinv(hits, checks - hits + 1, _RISK / 2) if hits else 0
    high = betaincinv(hits + 1, checks - hits, 1 - _RISK / 2) if hits < checks else 1
    return Rate(int(alarms.sum()), realised, float(low), float(high))


def _confirmed(p: NDArray[np.float64], rate: float) -> float:
    """The highest threshold, up to `rate`, with so few alarms that the true rate is at most `rate`."""
    too_many = int(np.searchsorted(bdtr(np.arange(len(p)), len(p), rate), _RISK, side="right"))
    return min(rate, math.nextafter(p[max(too_many - 1, 0)], 0))


def _extrapolated(p: NDArray[np.float64], rate: float, levels: list[Level]) -> float:
    """`rate`, lowered by the worst excess that the corpus does show, and below every p-value seen."""
    excess = max(
        (level.own.high / level.declared for level in levels if level.own.low > level.declared), default=1
    )
    return min(rate / excess, math.nextafter(p[0], 0))


def _rounded_down(threshold: float) -> float:
    digits, exponent = f"{max(threshold, 1e-300):.16e}".split("e")
    short = float(f"{threshold:.1e}")
    return short if 0 < short <= threshold else float(f"{digits[:3]}e{exponent}")
