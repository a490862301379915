"""The report's tables, but for the paper's own. Each function yields rows, the headings first."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import combinations

import numpy as np

from benchmarks.evaluation.arms import ARMS, Floats
from benchmarks.evaluation.edits import Edit, delete_words, replace_tokens, second_half
from benchmarks.evaluation.estimators import Scored, ratio, show, show_share
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.rewrites import REWRITTEN_ARMS
from benchmarks.evaluation.studies import LARGE, MAIN_ARMS, STUDIES

Rows = Iterator[list[str]]

MARKED = [arm for arm in MAIN_ARMS if arm != "unmarked"]
SETTINGS = ("hot", "usual", "cold", "large")
TITLES = {s.name: f"{'360M' if s.model == LARGE else '135M'}, {s.setting}" for s in STUDIES}
EDITS: dict[str, Edit] = {
    "20% of tokens replaced": replace_tokens(0.2),
    "10% of words deleted": delete_words(0.1),
    "20% of words deleted": delete_words(0.2),
    "50% of words deleted": delete_words(0.5),
    "first half cut": second_half,
}
REPLACED = next(iter(EDITS))
WINDOWS = ["layered, window 1", "layered, window 2", "layered", "layered, window 4"]


def ngrams(ids: list[int]) -> set[tuple[int, ...]]:
    return {tuple(ids[i : i + 4]) for i in range(len(ids) - 3)}


def shared_opening(a: list[int], b: list[int]) -> int:
    return int(np.cumprod(np.equal(a[: len(b)], b[: len(a)])).sum())


def diversity_kept(replies: list[Reply]) -> Floats:
    """The share of two samples' chance to disagree that survives, over the steps that were marked."""
    marked = [np.isfinite(ARMS[reply.arm].scores(reply.key, reply.ids)) for reply in replies]
    after = [np.dot(reply.marked_disagreement, steps) for reply, steps in zip(replies, marked, strict=True)]
    before = [np.dot(reply.disagreement, steps) for reply, steps in zip(replies, marked, strict=True)]
    return ratio(replies, after, before)


class Results:
    def __init__(
        self, studies: dict[str, list[Reply]], rewrites: dict[str, list[tuple[Reply, list[int]]]]
    ) -> None:
        self.studies = studies | {"usual": studies["usual"] + studies["variants"]}
        self.rewrites = rewrites
        self.scored = cache(
            lambda study, arm, edit=None: Scored.of(arm, self.studies[study], EDITS.get(edit))
        )

    def replies(self, study: str, arm: str) -> list[Reply]:
        return [reply for reply in self.studies[study] if reply.arm == arm]

    def attacked(self, arm: str, attack: str) -> tuple[Scored, Scored]:
        """Replies at the usual setting, before and after."""
        if attack in EDITS:
            return self.scored("usual", arm), self.scored("usual", arm, attack)
        ids = {reply.prompt: ids for reply, ids in self.rewrites[attack] if reply.arm == arm}
        replies = [reply for reply, _ in self.rewrites[attack]]
        return Scored.of(arm, replies), Scored.of(arm, replies, lambda reply: ids[reply.prompt])

    def per_token(self, study: str, arm: str, fact: str) -> Floats:
        replies = self.replies(study, arm)
        return ratio(replies, [sum(getattr(r, fact)) for r in replies], [len(r.ids) for r in replies])

    def tokens_to_detect(self) -> Rows:
        yield ["", *(TITLES[study] for study in SETTINGS)]
        yield ["nats a token", *(show(self.per_token(study, "unmarked", "entropy")) for study in SETTINGS)]
        for arm in MARKED:
            cells = (self.scored(study, arm) for study in SETTINGS)
            yield [
                arm,
                *(show(cell.tokens_to_detect, ".0f") if cell.replies else "not run" for cell in cells),
            ]
        late = (self.scored(study, "gumbel").without_opening(3).tokens_to_detect for study in SETTINGS)
        yield ["gumbel, first 3 tokens not scored", *(show(draws, ".0f") for draws in late)]
        for arm in ("layered", "gumbel"):
            edited = (self.scored(study, arm, REPLACED).tokens_to_detect for study in SETTINGS)
            yield [f"{arm}, {REPLACED}", *(show(draws, ".0f") for draws in edited)]

    def ratios(self) -> Rows:
        def over(top: str, bottom: str, *edit: str) -> Iterator[str]:
            for study in SETTINGS:
                yield show(
                    self.scored(study, top, *edit).tokens_to_detect
                    / self.scored(study, bottom, *edit).tokens_to_detect
                )

        yield ["", *(TITLES[study] for study in SETTINGS)]
        yield ["paper / layered", *over("paper", "layered")]
        yield ["layered / gumbel", *over("layered", "gumbel")]
        kept = (show(diversity_kept(self.replies(study, "layered")), ".1%") for study in SETTINGS)
        yield ["diversity that layered keeps", *kept]
        yield [f"layered / gumbel, {REPLACED}", *over("layered", "gumbel", REPLACED)]
        single = [
            [self.scored(s, arm).tokens_to_detect_unchained() for s in SETTINGS]
            for arm in ("layered", "gumbel")
        ]
        yield ["layered / gumbel, within single replies", *map(show, np.divide(*single))]

    def detection(self) -> Rows:
        lengths = (50, 100, 200)
        yield ["", "", "p", "replies", "whole replies", *(f"{length} tokens" for length in lengths)]
        for study in SETTINGS:
            for cell in filter(lambda cell: cell.replies, (self.scored(study, arm) for arm in MARKED)):
                cuts = [cell, *map(cell.cut, lengths)]
                sizes = " / ".join(str(len(cut.replies)) for cut in cuts)
                for p in (1e-2, 1e-4):
                    yield [
                        TITLES[study],
                        cell.arm,
                        f"{p:g}",
                        sizes,
                        *(show_share(c.replies, c.detected(p)) for c in cuts),
                    ]

    def variants(self) -> Rows:
        yield ["", "tokens to detect", f"with {REPLACED}", "diversity kept", "tokens scored"]
        for arm in [*WINDOWS, "layered, 16 layers", *MARKED[1:]]:
            cell = self.scored("usual", arm)
            needed = (show(each.tokens_to_detect, ".0f") for each in self.attacked(arm, REPLACED))
            scored = ratio(cell.replies, cell.counts, [len(terms) for terms in cell.terms])
            yield [arm, *needed, show(diversity_kept(cell.replies), ".0%"), show(scored, ".0%")]

    def surviving_signal(self, arm: str, attack: str) -> Floats:
        before, after = self.attacked(arm, attack)
        return ratio(before.replies, after.signal, before.signal) if before.replies else np.full(2, np.nan)

    def attacks(self) -> Rows:
        def left(arm: str, attack: str) -> str:
            was_run = attack in EDITS or arm in REWRITTEN_ARMS
            return show(self.surviving_signal(arm, attack), ".0%") if was_run else "not run"

        yield ["signal left", *MARKED]
        for attack in [*EDITS, *self.rewrites]:
            yield [attack, *(left(arm, attack) for arm in MARKED)]

    def margins(self) -> Rows:
        bands = [(4, 8), (8, 16), (16, np.inf)]
        yield ["still detected, by −log10 p before", *(f"{low} to {high}" for low, high in bands)]
        for attack in [*EDITS, *self.rewrites]:
            before, after = self.attacked("layered", attack)
            rows = [
                np.flatnonzero((-before.log10_p >= low) & (-before.log10_p < high)) for low, high in bands
            ]
            yield [
                attack,
                *(
                    f"{show_share([after.replies[i] for i in at], after.detected()[at])}, n={len(at)}"
                    for at in rows
                ),
            ]

    def quality(self) -> Rows:
        def figures(study: str, arm: str) -> np.ndarray:
            replies = self.replies(study, arm)
            loops = [len(ngrams(reply.ids)) < (len(reply.ids) - 3) / 2 for reply in replies]
            lengths = [len(reply.ids) for reply in replies]
            return np.array(
                [self.per_token(study, arm, "log_p"), ratio(replies, lengths), ratio(replies, loops)]
            )

        yield ["", "", "replies", "log-probability a token", "tokens a reply", "replies that loop"]
        for study in [*SETTINGS, "one-key"]:
            title = TITLES[study] + (", one key" if study == "one-key" else "")
            for arm in filter(lambda arm: self.replies(study, arm), MAIN_ARMS):
                sign = "" if arm == "unmarked" else "+"
                draws = figures(study, arm) - (figures(study, "unmarked") if sign else 0)
                cells = map(show, draws, (f"{sign}.3f", f"{sign}.0f", f"{sign}.1%"))
                yield [title, arm, str(len(self.replies(study, arm))), *cells]

    def samples_under_one_key(self) -> Rows:
        yield ["two replies to one prompt", "identical", "tokens of shared opening", "4-grams shared"]
        for arm in MAIN_ARMS:
            samples = defaultdict(list)
            for reply in self.replies("one-key", arm):
                samples[reply.prompt].append(reply)
            pairs = [pair for replies in samples.values() for pair in combinations(replies, 2)]
            firsts, grams = [a for a, _ in pairs], [(ngrams(a.ids), ngrams(b.ids)) for a, b in pairs]
            yield [
                arm,
                show_share(firsts, [a.ids == b.ids for a, b in pairs]),
                show(ratio(firsts, [shared_opening(a.ids, b.ids) for a, b in pairs]), ".0f"),
                show(
                    ratio(firsts, [2 * len(a & b) for a, b in grams], [len(a) + len(b) for a, b in grams]),
                    ".0%",
                ),
            ]
