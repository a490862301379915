"""Marked passages in a longer text. Positions here count scored tokens only.

The verdict tests a family of windows that depends on nothing but the text's length, so a Bonferroni
correction over it is valid. `locate` then finds edges freely, as it decides no verdict.

`walk` is the running sum of the tokens' z-scores, from 0: a span's z-score is its rise over √length.
"""

import math
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Walk = NDArray[np.float64]
Span = tuple[int, int]

LONG_TEXT = 200  # scored tokens from which a text is searched
WHOLE_TEXT_SHARE = 0.75  # of the false-alarm rate; the windows share the rest equally

_FINEST_STEP = 8
_STEPS_LONG = range(5, 10)  # a window is this many steps long, and steps double
_EDGE_NATS = 5  # the evidence it takes to call a text's first or last tokens unmarked


def best_window(walk: Walk) -> tuple[int, int, int]:
    """The start and end of the window with the highest z-score, and the number of windows tried."""
    tokens = len(walk) - 1
    starts, ends, scales = _windows(tokens.bit_length())
    count = int(ends.searchsorted(np.int32(tokens), side="right"))
    if not count:
        return 0, tokens, 1
    best = ((walk.take(ends[:count]) - walk.take(starts[:count])) * scales[:count]).argmax()
    return int(starts[best]), int(ends[best]), count


@cache
def _windows(bits: int) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float32]]:
    """Starts, ends and 1/√length, in order of end, so that a shorter text's windows are a prefix."""
    shapes = [(_FINEST_STEP, steps) for steps in range(2, _STEPS_LONG.start)]
    shapes += [(_FINEST_STEP << level, steps) for level in range(bits) for steps in _STEPS_LONG]
    runs = [np.arange(step * steps, 1 << bits, step, np.int32) for step, steps in shapes]
    lengths = np.repeat([step * steps for step, steps in shapes], [len(run) for run in runs])
    ends = np.concatenate(runs)
    order = ends.argsort(kind="stable")
    return (ends - lengths)[order].astype(np.int32), ends[order], (lengths[order] ** -0.5).astype(np.float32)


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


def _refine(walk: Walk, span: Span, region: Span) -> Span:
    """The likeliest edges for a mark as strong as that in `span`, with no unmarked stretch inside."""
    reach = span[1] - span[0]
    low, high = max(region[0], span[0] - reach), min(region[1], span[1] + reach)
    settled = False
    while True:
        # The log-likelihood ratio of "marked at this rate": it climbs in a passage and falls outside.
        rate = (walk[span[1]] - walk[span[0]]) / (span[1] - span[0])
        ratio = rate * walk[low : high + 1] - np.arange(high + 1 - low) * (rate * rate / 2)
        fall = np.maximum.accumulate(ratio) - ratio
        if fall.max() < _EDGE_NATS and (low, high) == region:
            return region
        end = int((ratio - np.minimum.accumulate(ratio)).argmax())
        start = int(ratio[: end + 1].argmin())
        if start == end:
            return span
        bottom = start + int(fall[start : end + 1].argmax())
        top = start + int(ratio[start : bottom + 1].argmax())
        if ratio[top] - ratio[bottom] > 2 * _EDGE_NATS + math.log(end - start):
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


def _z_score(walk: Walk, span: Span) -> float:
    return (walk[span[1]] - walk[span[0]]) / math.sqrt(max(span[1] - span[0], 1))
