"""Cutting tokens into sentences, and guessing which of them are in some hidden state."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dipmark_vllm.detect.positions import Places
from dipmark_vllm.detect.token_kinds import Kind, Kinds

Floats = NDArray[np.float64]

_LONGEST = 96  # tokens; a longer sentence goes in blocks
_BLOCK = 32
_LIST_NUMBER = 3  # tokens at the start of a line, such as "12.", that are no sentence yet
_STRETCH = 512  # sentences, over which a chain all but forgets how it began
SUREST = 40.0  # nats, beyond which odds could overflow


def sentence_edges(kinds: Kinds, part_starts: Places) -> Places:
    """Where each sentence or line starts, and then the end. `part_starts` run from 0 to that end."""
    # NumPy is slow to take a member of an enum, so it gets their values.
    before, own = kinds[:-1], kinds[1:]
    starts_line = np.zeros(len(kinds) + 1, bool)
    starts_line[1:-1] = (before == Kind.LINE_BREAK.value) & (own != Kind.LINE_BREAK.value)
    starts_line[part_starts] = True

    follows_stop = (before == Kind.STOP.value) & ((own <= Kind.SPACE.value) | (own >= Kind.INITIAL.value))
    follows_stop[1:] &= kinds[:-2] != Kind.INITIAL.value
    follows_stop |= (before == Kind.UNSPACED_STOP.value) & (own != Kind.LINE_BREAK.value)
    is_edge = starts_line.copy()
    is_edge[1:-1] |= follows_stop
    for back in range(2, _LIST_NUMBER + 1):
        follows_number = starts_line[:-back] & (kinds[: max(len(kinds) + 1 - back, 0)] == Kind.DIGITS.value)
        is_edge[back:] &= starts_line[back:] | ~follows_number

    edges = np.flatnonzero(is_edge)
    for long in np.flatnonzero(edges[1:] - edges[:-1] > _LONGEST).tolist():
        is_edge[edges[long] : edges[long + 1] - _BLOCK // 2 : _BLOCK] = True
    return np.flatnonzero(is_edge)


def chain(log_ratios: Floats, enter: ArrayLike, leave: ArrayLike) -> tuple[Floats, Floats]:
    """Each sentence's chance of being in the state, and ln of the likelihood of them all, under each guess.

    `log_ratios` [sentences, ..., guesses] is the evidence that a sentence is in the state. From one
    sentence to the next, a guess enters it with the chance `enter`, and leaves it with the chance `leave`.
    """
    entering, leaving = np.asarray(enter), np.asarray(leave)
    ratios = np.exp(log_ratios.clip(-SUREST, SUREST))
    # Such a chain is the same backwards, so one pass serves both directions.
    prior_odds = _prior_odds(np.stack([ratios, ratios[::-1]], axis=1), entering, leaving)
    from_before, from_after = prior_odds[:, 0], prior_odds[::-1, 1]
    posterior_odds = ratios * from_before * from_after / (entering / leaving)
    log_likelihood = (np.log1p(from_before * ratios) - np.log1p(from_before)).sum(axis=0)
    return posterior_odds / (1 + posterior_odds), log_likelihood


def _prior_odds(ratios: Floats, entering: Floats, leaving: Floats) -> Floats:
    """Each sentence's odds, given those before it.

    A long text's stretches run side by side, and run again until each starts where the one before it ends.
    """
    count, *shape = ratios.shape
    length = max(min(count, _STRETCH), 1)
    stretches = np.ones((count // length + bool(count % length), length, *shape))
    stretches.reshape(-1, *shape)[:count] = ratios
    prior_odds = np.empty_like(stretches)

    ones = np.ones((len(stretches), *shape))  # NumPy is quickest where all shapes are the same
    entering, leaving = entering * ones, leaving * ones
    staying_in, staying_out = 1 - leaving, 1 - entering
    starts = entering / leaving
    for _ in stretches:  # each run settles at least one more
        odds = starts
        for number in range(length):
            prior_odds[:, number] = odds
            odds = odds * stretches[:, number]
            odds = (entering + staying_in * odds) / (staying_out + leaving * odds)
        if not (np.abs(odds[:-1] / starts[1:] - 1) > 1e-12).any():
            break
        starts[1:] = odds[:-1]
    return prior_odds.reshape(-1, *shape)[:count]
