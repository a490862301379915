"""Marked passages in a longer text. Positions here count scored tokens only.

The verdict tests a family of windows that depends on nothing but the text's length, so a Bonferroni
correction over it is valid. `locate` then finds edges freely, as it decides no verdict.

`walk` is the running sum of the tokens' z-scores, from 0: a span's z-score is its rise over √length.
"""

import math
from functools import cache
from itertools import pairwise, takewhile
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Walk = NDArray[np.float64]
Span = tuple[int, int]

LONG_TEXT = 200  # scored tokens from which a text is searched
WHOLE_TEXT_SHARE = 0.75  # of the false-alarm rate; the windows share the rest equally

# A window is 8 to 15 steps long and starts on a multiple of its step, which doubles from 4 tokens.
# Finer grids pay more for their windows than they gain, and coarser ones miss edges.
_SHAPES = [(4, 5), (4, 6), (4, 7), *((4 << level, steps) for level in range(24) for steps in range(8, 16))]
_TABLE_TOKENS = 2048  # up to here, looking every window up is faster than a loop over shapes
_CORE_NATS = 3
_PIECE_Z = 3.0
_EDGE_NATS = 5  # the evidence it takes to call a text's first or last tokens unmarked


def best_window(walk: Walk) -> tuple[int, int, int]:
    """The start and end of the window with the highest z-score, and the number of windows tried."""
    tokens = len(walk) - 1
    if tokens <= _TABLE_TOKENS:
        starts, ends, scales, counts = _table()
        if not (count := counts[tokens]):
            return 0, tokens, 1
        best = ((walk[ends[:count]] - walk[starts[:count]]) * scales[:count]).argmax()
        return int(starts[best]), int(ends[best]), count
    leaders, count = [], 0
    for step, steps in takewhile(lambda shape: shape[0] * shape[1] <= tokens, _SHAPES):
        rises = walk[step * steps :: step] - walk[: -step * steps : step]
        start = int(rises.argmax()) * step
        leaders.append((start, start + step * steps))
        count += len(rises)
    return *max(leaders, key=lambda span: _z_score(walk, span)), count


@cache
def _table() -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.float64], list[int]]:
    """Starts, ends and 1/√length in order of end, and how many of them fit a text of each length."""
    runs = [np.arange(step * steps, _TABLE_TOKENS + 1, step) for step, steps in _SHAPES]
    lengths = np.repeat([step * steps for step, steps in _SHAPES], [len(run) for run in runs])
    order = np.concatenate(runs).argsort(kind="stable")
    ends, lengths = np.concatenate(runs)[order], lengths[order]
    return ends - lengths, ends, lengths**-0.5, ends.searchsorted(range(_TABLE_TOKENS + 1), "right").tolist()


def locate(walk: Walk, found: Span, threshold: float) -> list[Span]:
    """The passage around `found`, and every other one that would reach `threshold` too, in order."""
    tokens = len(walk) - 1
    spans = [_refine(walk, found, (0, tokens))]
    if spans == [(0, tokens)]:
        return spans
    windows = best_window(walk)[2]
    least_z = -NormalDist().inv_cdf(max(threshold * (1 - WHOLE_TEXT_SHARE) / windows, 1e-300))
    regions = [(0, spans[0][0]), (spans[0][1], tokens)]
    while regions:
        low, high = regions.pop()
        start, end, _ = best_window(walk[low : high + 1])
        if _z_score(walk, (low + start, low + end)) >= least_z:
            start, end = _refine(walk, (low + start, low + end), (low, high))
            spans.append((start, end))
            regions += (low, start), (end, high)
    return sorted(spans)


def cut_at(walk: Walk, span: Span, cuts: NDArray[np.intp]) -> list[Span]:
    """The pieces of `span` between `cuts` that show a mark by themselves, or else the best piece."""
    inside = cuts[cuts.searchsorted(span[0], "right") : cuts.searchsorted(span[1])].tolist()
    pieces = list(pairwise([span[0], *inside, span[1]]))
    least_z = min(_PIECE_Z, max(_z_score(walk, piece) for piece in pieces))
    return [piece for piece in pieces if _z_score(walk, piece) >= least_z]


def _refine(walk: Walk, span: Span, region: Span) -> Span:
    """The likeliest edges for a mark as strong as that in `span`, with no unmarked stretch inside."""
    span = _core(walk, span)
    reach = span[1] - span[0]
    low, high = max(region[0], span[0] - reach), min(region[1], span[1] + reach)
    settled = False
    while True:
        # The log-likelihood ratio of "marked at this rate": it climbs in a passage and falls outside.
        rate = (walk[span[1]] - walk[span[0]]) / (span[1] - span[0])
        ratio = rate * walk[low : high + 1] - np.arange(high + 1 - low) * (rate * rate / 2)
        if (low, high) == region and _falls(ratio).max() < _EDGE_NATS:
            return region
        end = int((ratio - np.minimum.accumulate(ratio)).argmax())
        start = int(ratio[: end + 1].argmin())
        if start == end:
            return span
        bottom = start + int(_falls(ratio[start : end + 1]).argmax())
        top = start + int(ratio[start : bottom + 1].argmax())
        if ratio[top] - ratio[bottom] > _EDGE_NATS + math.log(end - start):
            sides = (low + start, low + top), (low + bottom, low + end)
            span = max(sides, key=lambda side: _z_score(walk, side))
            low, high = (low, low + bottom - 1) if span == sides[0] else (low + top + 1, high)
            settled = False
        elif settled:
            from_first = low == 0 and ratio[0] - ratio[start] < _EDGE_NATS
            to_last = high == len(walk) - 1 and ratio[end] - ratio[-1] < _EDGE_NATS
            return low if from_first else low + start, high if to_last else low + end
        else:
            span, settled = (low + start, low + end), True  # once more, with the rate of these edges


def _core(walk: Walk, span: Span) -> Span:
    """`span`, or a far stronger part of it: many passages with gaps between can pass for one weak one."""
    length = span[1] - span[0]
    if length < 2 * LONG_TEXT:
        return span
    inside = walk[span[0] : span[1] + 1]
    above_average = inside - np.linspace(inside[0], inside[-1], length + 1)
    start, end, _ = best_window(above_average)
    excess = max(_z_score(above_average, (start, end)), 0) ** 2 / (1 - (end - start) / (length + 1))
    return (span[0] + start, span[0] + end) if excess / 2 > _CORE_NATS + math.log(length) else span


def _falls(ratio: Walk) -> Walk:
    return np.maximum.accumulate(ratio) - ratio


def _z_score(walk: Walk, span: Span) -> float:
    return (walk[span[1]] - walk[span[0]]) / math.sqrt(max(span[1] - span[0], 1))
