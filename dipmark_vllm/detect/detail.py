"""Where in a text its evidence lies: passages, the curve, and each token's share."""

import numpy as np

from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.passages import Span, cut_at, locate
from dipmark_vllm.detect.result import Passage
from dipmark_vllm.detect.tokens import Tokens

_LONG_REPEAT = 64  # unscored tokens in a row, which nothing shows to be marked, so they end a passage
_CURVE_POINTS = 400
_CURVE_STEP = 8  # the fewest tokens between two points of the curve
_CURVE_STEPS = 4  # that a point sums


def passages(tokens: Tokens, evidence: Evidence, row: int, threshold: float) -> list[Passage]:
    walk = evidence.walk(row)
    best = evidence.best_span(row)
    spans = locate(walk, Span(best.start // walk.stride, best.end // walk.stride), threshold)

    places = evidence.statistic.positions.of(row)
    unscored = tokens.subject_starts[row + 1] - tokens.subject_starts[row] - len(places)
    if spans == [walk.whole] and unscored <= _LONG_REPEAT:
        return [Passage(0, tokens.length_of(row))]

    after_repeats = (np.flatnonzero(np.diff(places) > _LONG_REPEAT) + 1) // walk.stride
    pieces = [piece for span in spans for piece in cut_at(walk, span, after_repeats)]
    firsts, ends = np.array(pieces).T * walk.stride
    # A passage begins with the texture key of its first marked token.
    edges = np.column_stack([places[firsts] - evidence.watermark.window, places[ends - 1] + 1])
    offsets = tokens.offsets(row, np.maximum.accumulate(edges.ravel()))
    return _merged([Passage(start, end) for start, end in zip(offsets[::2], offsets[1::2], strict=True)])


def curve(tokens: Tokens, evidence: Evidence, row: int) -> list[tuple[int, float]]:
    """Offsets, each with the z-score of the tokens around it."""
    walk = evidence.walk(row)
    step = max(_CURVE_STEP, walk.whole.length // _CURVE_POINTS)
    width = _CURVE_STEPS * step
    starts = np.arange(0, walk.whole.length - width + 1, step)
    z_scores = [round(float(walk.z_score(Span(start, start + width))), 1) for start in starts.tolist()]
    middles = evidence.statistic.positions.of(row)[(starts + width // 2) * walk.stride]
    return list(zip(tokens.offsets(row, middles), z_scores, strict=True))


def token_shares(tokens: Tokens, evidence: Evidence, row: int) -> list[tuple[int, int, float]]:
    """Each scored token's start, end and share of green."""
    places = evidence.statistic.positions.of(row)
    edges = tokens.offsets(row, np.column_stack([places, places + 1]).ravel())
    return list(zip(edges[::2], edges[1::2], evidence.green_shares(row).tolist(), strict=True))


def _merged(ordered: list[Passage]) -> list[Passage]:
    merged: list[Passage] = []
    for passage in ordered:
        if merged and passage.start <= merged[-1].end:
            merged[-1].end = passage.end
        else:
            merged.append(passage)
    return merged
