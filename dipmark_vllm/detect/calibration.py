"""False alarms on human text: realised against declared, under the user's keys and under fresh ones.

A p-value is exact over the choice of key. One key can favour the phrases that a corpus keeps using.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, betaincinv

from dipmark_vllm.detect.batch import Text, batched
from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.errors import DipmarkError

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
    detector: Detector, texts: Iterable[Text], rate: float | None = None, fresh_keys: int = 100, seed: int = 0
) -> Calibration:
    """Run the whole detector, as configured, on `texts`. Those that it cannot check are left out."""
    rate = detector.threshold if rate is None else rate
    if not 0 < rate < 1:
        raise DipmarkError(f"The rate must be above 0 and below 1, not {rate}.")
    declared = sorted({*RATES, rate}, reverse=True)
    rng = np.random.default_rng(seed)
    others = [_rekeyed(detector, rng) for _ in range(fresh_keys)]
    own = [np.empty(0)]
    alarms = np.zeros((fresh_keys, len(declared)), int)
    for group in batched(texts):
        batch = detector.batch(group)
        own.append(detector.p_values(batch))
        for number, other in enumerate(others):
            alarms[number] += (other.p_values(batch)[:, None] <= declared).sum(axis=0)
    p = np.sort(np.concatenate(own))
    p = p[~np.isnan(p)]
    if not len(p):
        raise DipmarkError("The corpus has no text that could be checked.")
    levels = [
        Level(
            level,
            _rate(np.array([(p <= level).sum()]), len(p)),
            _rate(counts, len(p)),
            counts.max().item() / len(p),
        )
        for level, counts in zip(declared, alarms.T, strict=True)
    ]
    needed = math.ceil(math.log(_RISK) / math.log1p(-rate))
    threshold = _confirmed(p, rate) if len(p) >= needed else _extrapolated(p, rate, levels)
    return Calibration(len(p), fresh_keys, levels, rate, needed, len(p) >= needed, _rounded_down(threshold))


def split(text: str, size: int) -> Iterator[str]:
    """Pieces of `size` characters or up to half as many again, so that none is a stub."""
    count = max(round(len(text) / size), 1)
    return (text[len(text) * n // count : len(text) * (n + 1) // count] for n in range(count))


def _rekeyed(detector: Detector, rng: np.random.Generator) -> Detector:
    keys = (replace(key, watermark=replace(key.watermark, secret=rng.bytes(16))) for key in detector.keys)
    return replace(detector, keys=tuple(keys))


def _rate(alarms: NDArray[np.int64], texts: int) -> Rate:
    """A Clopper–Pearson interval from each key's alarms, widened as far as the keys differ beyond chance."""
    realised = float(alarms.mean() / texts)
    binomial_variance = texts * realised * (1 - realised)
    clustering = (
        max(alarms.var(ddof=1) / binomial_variance, 1) if len(alarms) > 1 and binomial_variance else 1
    )
    hits, trials = alarms.sum() / clustering, len(alarms) * texts / clustering
    low = betaincinv(hits, trials - hits + 1, _RISK / 2) if hits else 0
    high = betaincinv(hits + 1, trials - hits, 1 - _RISK / 2) if hits < trials else 1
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


def plot(calibration: Calibration, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.8), layout="constrained")
    axes = figure.subplots()
    declared = np.array([level.declared for level in calibration.levels])
    floor = declared.min() / 30
    axes.plot(declared, declared, "--", color="grey", label="realised = declared")
    series = {
        "your key": ([level.own for level in calibration.levels], 0.93),
        f"pooled over {calibration.fresh_keys} fresh keys": (
            [level.fresh for level in calibration.levels],
            1.07,
        ),
    }
    for number, (label, (rates, shift)) in enumerate(series.items()):
        axes.vlines(
            declared * shift, [max(r.low, floor) for r in rates], [r.high for r in rates], f"C{number}"
        )
        axes.plot(
            declared * shift, [r.realised or np.nan for r in rates], "o", color=f"C{number}", label=label
        )
    worst = [level.worst_fresh or np.nan for level in calibration.levels]
    axes.plot(declared, worst, "x", color="C3", label="the worst fresh key")
    axes.set(xscale="log", yscale="log", ylim=(floor, 1), xlabel="declared false-alarm rate")
    axes.set(
        ylabel="realised rate, with its 95% interval", title=f"False alarms on {calibration.texts:,} texts"
    )
    axes.legend(title="A bar with no dot: no alarm", loc="lower right")
    figure.savefig(path, dpi=130)
