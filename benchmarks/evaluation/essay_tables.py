"""The report's tables on essays, and on the weights that need no model."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.evaluation import essays, helped
from benchmarks.evaluation.essays import Essay
from benchmarks.evaluation.estimators import THRESHOLD, Scored, show
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.stored_model import stored_model
from benchmarks.evaluation.studies import LARGE, SMALL
from benchmarks.evaluation.tables import Rows, diversity_kept
from dipmark_vllm.detect import Detector
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer

# The replies' study, and the model that reads them.
SETTINGS = {
    "360M": ("essays", LARGE),
    "360M at T = 1": ("essays-hot", LARGE),
    "360M in German": ("essays-german", LARGE),
    "360M, read by 135M": ("essays", SMALL),
    "1.7B, read by 360M": ("essays-largest", LARGE),
}


class Outcome(NamedTuple):
    """For one essay. The last three count characters, and are 0 where it is not found."""

    is_found: bool
    is_found_if_told: bool
    marked: int
    highlighted: int
    rightly_highlighted: int


def outcome(detector: Detector, essay: Essay) -> Outcome:
    result = detector.detect(essay.text)
    is_found = result.verdict == "watermarked"
    is_highlighted = np.zeros(len(essay.text), bool)
    for passage in result.passages:
        is_highlighted[passage.start : passage.end] = True
    characters = (
        essay.is_marked.sum() * is_found,
        is_highlighted.sum(),
        (is_highlighted & essay.is_marked).sum(),
    )
    return Outcome(is_found, _is_found_if_told(detector, essay), *characters)


def _is_found_if_told(detector: Detector, essay: Essay) -> bool:
    """The weighted score of the marked tokens alone, with the whole threshold and a normal tail."""
    comparison = next(detector.batch([essay.text]).comparisons())
    scoring = comparison.scoring
    scored = np.arange(len(scoring.positions.places))
    excess, variances = scoring.scores(comparison.key.watermark, False).weighted.excess(scored, scored + 1)
    last_characters = np.subtract(scoring.tokens.offsets(0, scoring.positions.places + 1), 1)
    is_marked = essay.is_marked[last_characters]
    return helped.normal_log_p(excess[is_marked].sum(), variances[is_marked].sum()) <= np.log(THRESHOLD)


def shares(outcomes: Iterable[Outcome]) -> list[str]:
    table = np.array(list(outcomes))
    found, told, marked, highlighted, right = table.sum(axis=0)
    fractions = (found, len(table)), (told, len(table)), (right, highlighted), (right, marked)
    return [f"{top / bottom:.0%}" if bottom else "none" for top, bottom in fractions]


class EssayResults:
    def __init__(self, replies: Callable[[str], list[Reply]], human: Sequence[str], folder: Path) -> None:
        self._replies = replies
        self._human = [text for number, text in enumerate(human) if not essays.is_for_tuning(number)]
        self._folder = folder

    def _unseen(self, study: str, arm: str = "layered") -> list[Reply]:
        replies = (reply for reply in self._replies(study) if reply.arm == arm)
        return [reply for reply in replies if not essays.is_for_tuning(reply.prompt)]

    def made(self, study: str, kind: str, count: int) -> list[Essay]:
        if kind in essays.KINDS:
            others = essays.german_texts() if study == "essays-german" else self._human
            return essays.essays(essays.KINDS[kind], self._unseen(study), others, count)
        return essays.essays(
            essays.pasted, self._unseen(study), essays.machine_texts(self._replies(study)), count
        )

    def essays(self, count: int) -> Rows:
        yield ["", "", "reader", "essays", "found", "if told where", "highlights right", "marked text shown"]
        for title, (study, reader) in SETTINGS.items():
            for kind in [*essays.KINDS, *(["Among machine text"] if title == "360M" else [])]:
                made = self.made(study, kind, count)
                for model in (stored_model(reader, self._folder), None):
                    outcomes = (outcome(helped.detector(essay.key, model), essay) for essay in made)
                    yield [title, kind, "model" if model else "none", str(len(made)), *shares(outcomes)]

    def weights(self) -> Rows:
        english = self._unseen("essays")
        tokenizer = load_tokenizer(SMALL)
        code = [reply for reply in english if "```" in tokenizer.decode(reply.ids)]
        yield ["tokens to detect", "replies", "count", "weights", "over the count"]
        for title, replies in {
            "English": english,
            "code": code,
            "German": self._unseen("essays-german"),
        }.items():
            count = Scored.of("layered", replies).tokens_to_detect
            weights = helped.layered_tokens(None, replies)
            yield [title, str(len(replies)), show(count, ".0f"), show(weights, ".0f"), show(weights / count)]

    def rivals(self) -> Rows:
        english = self._unseen("essays")
        ours = helped.layered_tokens(None, english)
        with_model = helped.layered_tokens(stored_model(LARGE, self._folder), english)
        yield ["", "tokens to detect", "ours over that", "with the model", "diversity kept under one key"]
        yield ["layered, with the model", show(with_model, ".0f"), "", "", ""]
        yield ["layered", show(ours, ".0f"), "", "", show(diversity_kept(english), ".0%")]
        for arm in ("gumbel", "dual-key"):
            replies = self._unseen("dual-key", arm)
            needed = Scored.of(arm, replies).tokens_to_detect
            ratios = show(ours / needed), show(with_model / needed)
            yield [arm, show(needed, ".0f"), *ratios, show(diversity_kept(replies), ".0%")]
