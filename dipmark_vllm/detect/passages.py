"""The edges of marked passages, in a text whose verdict is already `watermarked`.

These estimates decide no verdict, so they may search freely. Positions are points of a `Walk`.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.windows import GRID, LONG_TEXT, WHOLE_TEXT_SHARE, best_windows

Floats = NDArray[np.float64]

_CORE_NATS = 3
_PIECE_Z = 3.0
_EDGE_NATS = 5  # the evidence that it takes to call a stretch unmarked


class Span(NamedTuple):
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Walk:
    """Running sums over a text's scored tokens, with a point every `stride` tokens."""

    sums: Floats  # of the scores, less their means
    variances: Floats
    stride: int = 1

    @property
    def whole(self) -> Span:
        return Span(0, len(self.sums) - 1)

    def rise(self, span: Span) -> float:
        return self.sums[span.end] - self.sums[span.start]

    def variance(self, span: Span) -> float:
        return max(self.variances[span.end] - self.variances[span.start], 1e-9)

    def z_score(self, span: Span) -> float:
        return self.rise(span) / math.sqrt(self.variance(span))

    def part(self, span: Span) -> "Walk":
        points = slice(span.start, span.end + 1)
        return Walk(self.sums[points], self.variances[points], self.stride)

    def best_window(self, region: Span) -> tuple[Span, int]:
        """The window of `region` with the highest z-score, and how many were tried."""
        grid = slice(region.start, region.end + 1, GRID)
        found = best_windows(self.sums[None, grid], self.variances[None, grid], np.array([region.length]))
        start, end, tried = (column.item() for column in found)
        return Span(region.start + start, region.start + end), tried


def locate(walk: Walk, found: Span, threshold: float) -> list[Span]:
    """The passage around `found`, and every other one that would reach `threshold` too, in order."""
    first = _refine(walk, found, walk.whole)
    if first == walk.whole:
        return [first]
    _, tried = walk.best_window(walk.whole)
    least_z = -NormalDist().inv_cdf(max(threshold * (1 - WHOLE_TEXT_SHARE) / tried, 1e-300))
    passages = [first]
    regions = _beside(first, walk.whole)
    while regions:
        region = regions.pop()
        window, _ = walk.best_window(region)
        if walk.z_score(window) >= least_z:
            passages.append(_refine(walk, window, region))
            regions += _beside(passages[-1], region)
    return sorted(passages)


def cut_at(walk: Walk, span: Span, cuts: NDArray[np.intp]) -> list[Span]:
    """The pieces of `span` between `cuts` that show a mark by themselves, or else the best piece."""
    inside = cuts[cuts.searchsorted(span.start, "right") : cuts.searchsorted(span.end)].tolist()
    pieces = [Span(*edges) for edges in pairwise([span.start, *inside, span.end])]
    least_z = min(_PIECE_Z, max(map(walk.z_score, pieces)))
    return [piece for piece in pieces if walk.z_score(piece) >= least_z]


class _Likelihood:
    """The log-likelihood ratio of "marked as strongly as `sample`" against "unmarked", up to each point of
    `bounds`. It climbs inside a passage, and falls outside."""

    def __init__(self, walk: Walk, sample: Span, bounds: Span) -> None:
        rate = walk.rise(sample) / walk.variance(sample)
        part = walk.part(bounds)
        self._ratio = rate * part.sums - rate**2 / 2 * part.variances
        self._bounds = bounds

    def has_no_fall(self) -> bool:
        return _falls(self._ratio).max() < _EDGE_NATS

    def greatest_climb(self) -> Span:
        end = int((self._ratio - np.minimum.accumulate(self._ratio)).argmax())
        start = int(self._ratio[: end + 1].argmin())
        return Span(self._bounds.start + start, self._bounds.start + end)

    def gap_in(self, span: Span) -> Span | None:
        """The deepest fall inside `span`, if it is too deep to be chance."""
        ratio = self._over(span)
        bottom = int(_falls(ratio).argmax())
        top = int(ratio[: bottom + 1].argmax())
        is_deep = ratio[top] - ratio[bottom] > _EDGE_NATS + math.log(span.length)
        return Span(span.start + top, span.start + bottom) if is_deep else None

    def widened(self, span: Span, whole: Span) -> Span:
        """`span`, out to each end of the text that is not clearly unmarked."""
        inside = self._over(span)
        reaches_start = self._bounds.start == whole.start and self._ratio[0] - inside[0] < _EDGE_NATS
        reaches_end = self._bounds.end == whole.end and inside[-1] - self._ratio[-1] < _EDGE_NATS
        return Span(whole.start if reaches_start else span.start, whole.end if reaches_end else span.end)

    def _over(self, span: Span) -> Floats:
        return self._ratio[span.start - self._bounds.start : span.end - self._bounds.start + 1]


def _refine(walk: Walk, found: Span, region: Span) -> Span:
    """The likeliest edges for a mark as strong as that in `found`, with no unmarked stretch inside."""
    span = _core(walk, found)
    bounds = Span(max(region.start, span.start - span.length), min(region.end, span.end + span.length))
    was_fitted = False  # the first fit only serves to measure the mark's strength well
    while True:
        likelihood = _Likelihood(walk, span, bounds)
        if bounds == region and likelihood.has_no_fall():
            return region
        climb = likelihood.greatest_climb()
        if climb.length == 0:
            return span
        if gap := likelihood.gap_in(climb):
            span, bounds = _stronger_side(walk, climb, gap, bounds)
            was_fitted = False
        elif was_fitted:
            return likelihood.widened(climb, walk.whole)
        else:
            span = climb
            was_fitted = True


def _stronger_side(walk: Walk, span: Span, gap: Span, bounds: Span) -> tuple[Span, Span]:
    """The better side of `gap` in `span`, and bounds that keep it from crossing the gap again."""
    left, right = _beside(gap, span)
    if walk.z_score(left) >= walk.z_score(right):
        return left, Span(bounds.start, gap.end - 1)
    return right, Span(gap.start + 1, bounds.end)


def _core(walk: Walk, span: Span) -> Span:
    """`span`, or a far stronger part of it: many passages with gaps between can pass for one weak one."""
    if span.length < 2 * LONG_TEXT:
        return span
    inside = walk.part(span)
    average_rate = walk.rise(span) / walk.variance(span)
    above_average = Walk(inside.sums - average_rate * inside.variances, inside.variances)
    part, _ = above_average.best_window(inside.whole)
    share_outside = max(1 - inside.variance(part) / walk.variance(span), 1 / span.length)
    nats = max(above_average.z_score(part), 0) ** 2 / share_outside / 2
    if nats > _CORE_NATS + math.log(span.length):
        return Span(span.start + part.start, span.start + part.end)
    return span


def _beside(inner: Span, outer: Span) -> list[Span]:
    return [Span(outer.start, inner.start), Span(inner.end, outer.end)]


def _falls(ratio: Floats) -> Floats:
    return np.maximum.accumulate(ratio) - ratio
