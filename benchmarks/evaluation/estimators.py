"""Estimators. Each returns draws: the figure itself, then its value in each resample of the prompts.

Every arm gets the same resamples, so a ratio or a difference of draws is paired by prompt.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.evaluation.arms import ARMS, Floats
from benchmarks.evaluation.generate import Reply
from dipmark_vllm.measure.intervals import resample_weights, resampled_interval, widened

RESAMPLES = 400
THRESHOLD = 1e-4
CHAINS = 1000  # at least, in each draw


def weights(prompts: ArrayLike) -> np.ndarray:
    """[draws, replies]: how often each reply is drawn, given the number of its prompt."""
    return resample_weights(prompts, RESAMPLES)


def ratio(replies: Sequence[Reply], top: ArrayLike, bottom: ArrayLike = 1) -> Floats:
    """The sum of `top` over the sum of `bottom`; by default, a mean."""
    drawn = weights([reply.prompt for reply in replies])
    with np.errstate(all="ignore"):
        return drawn @ np.asarray(top, float) / (drawn @ np.broadcast_to(bottom, len(replies)))


def show(draws: Floats, style: str = ".2f") -> str:
    if np.isnan(draws).mean() > 0.025 or np.isnan(draws[0]):
        return "not reached"
    low, high = (format(end, style).rstrip("%") for end in resampled_interval(draws))
    return f"{draws[0]:{style}} ({low} to {high})"


def share_interval(replies: Sequence[Reply], hits: ArrayLike) -> tuple[float, float, float]:
    draws = ratio(replies, hits)
    return draws[0], *widened(draws[0], *resampled_interval(draws), len(replies))


def show_share(replies: Sequence[Reply], hits: ArrayLike) -> str:
    if not replies:
        return "none"
    value, low, high = share_interval(replies, hits)
    return f"{value:.0%} ({100 * low:.0f} to {100 * high:.0f})"


def chained_median(replies: Sequence[Reply], terms: list[Floats], log_p: Callable[..., Floats]) -> Floats:
    """The length at which half of the texts are detected.

    A reply's `terms` are [quantities, tokens], and `log_p` takes each quantity's sum. Most replies end before
    a weak mark shows, and dropping them would flatter it. So a text starts with a reply and, where that ends,
    goes on with others drawn at random.
    """
    rng = np.random.default_rng(0)
    copies = -(-CHAINS // len(terms))
    longest = sum(each.shape[1] for each in terms) // 2

    def median(counts: np.ndarray) -> float:
        order = np.repeat(np.arange(len(terms)), counts)
        chain = [terms[i] for _ in range(copies + 1) for i in rng.permutation(order)]
        running = np.hstack([np.zeros((len(terms[0]), 1)), *chain]).cumsum(1)
        starts = np.cumsum([0] + [part.shape[1] for part in chain[: copies * len(order) - 1]])
        starts = starts[starts + longest < running.shape[1]][:: max(len(starts) // 4000, 1)]

        def half_detected(length: int) -> bool:
            found = log_p(*(running[:, starts + length] - running[:, starts]))
            return bool(np.mean(found <= np.log(THRESHOLD)) >= 0.5)

        bound = next(
            (2**power for power in range(5, longest.bit_length()) if half_detected(2**power)), longest
        )
        length = bisect_left(range(bound), True, key=half_detected)
        return length if length < longest else np.nan

    drawn = weights([reply.prompt for reply in replies])
    return np.array([median(counts) for counts in [drawn[0] * 20, *drawn[1:]]], float)


@dataclass
class Scored:
    """Replies, each with the terms that `arm`'s detector gives its tokens."""

    arm: str
    replies: list[Reply]
    terms: list[Floats]

    @classmethod
    def of(cls, arm: str, replies: list[Reply], edit: Callable[[Reply], list[int]] | None = None) -> "Scored":
        own = [reply for reply in replies if reply.arm == arm]
        return cls(
            arm, own, [ARMS[arm].scores(reply.key, edit(reply) if edit else reply.ids) for reply in own]
        )

    def cut(self, length: int) -> "Scored":
        """The first `length` tokens of the replies that are so long."""
        kept = [i for i, terms in enumerate(self.terms) if len(terms) >= length]
        return Scored(self.arm, [self.replies[i] for i in kept], [self.terms[i][:length] for i in kept])

    def without_opening(self, tokens: int) -> "Scored":
        return Scored(
            self.arm, self.replies, [np.where(np.arange(len(t)) < tokens, np.nan, t) for t in self.terms]
        )

    @cached_property
    def totals(self) -> Floats:
        return np.array([np.nansum(terms) for terms in self.terms])

    @cached_property
    def counts(self) -> Floats:
        return np.array([np.isfinite(terms).sum() for terms in self.terms], float)

    @property
    def signal(self) -> Floats:
        return self.totals - ARMS[self.arm].chance * self.counts

    @property
    def log10_p(self) -> Floats:
        return ARMS[self.arm].log_p(self.totals, self.counts) / np.log(10)

    def detected(self, threshold: float = THRESHOLD) -> np.ndarray:
        return self.log10_p <= np.log10(threshold)

    @cached_property
    def tokens_to_detect(self) -> Floats:
        sums = [np.stack([np.nan_to_num(terms), np.isfinite(terms)]) for terms in self.terms]
        return chained_median(self.replies, sums, ARMS[self.arm].log_p)

    def tokens_to_detect_unchained(self) -> Floats:
        """The same among single replies that are long enough, where half of them ever get there."""
        drawn = weights([reply.prompt for reply in self.replies])
        lengths = np.arange(1, max(map(len, self.terms)) + 1)
        terms = np.array(
            [np.pad(each, (0, len(lengths) - len(each)), constant_values=np.nan) for each in self.terms]
        )
        reached = np.array([len(each) for each in self.terms])[:, None] >= lengths
        log_p = ARMS[self.arm].log_p(np.nancumsum(terms, 1), np.isfinite(terms).cumsum(1))
        half = 2 * drawn @ (reached & (log_p <= np.log(THRESHOLD))).astype(float) > drawn @ reached.astype(
            float
        )
        return np.where(half.any(1), lengths[half.argmax(1)], np.nan)


def auc(marked: Floats, unmarked: Floats, prompts: ArrayLike) -> Floats:
    """The chance that a marked text outscores an unmarked one. Both are in the order of `prompts`."""
    drawn, wins = weights(prompts), (np.sign(marked[:, None] - unmarked) + 1) / 2
    return ((drawn @ wins) * drawn).sum(1) / drawn.sum(1) ** 2
