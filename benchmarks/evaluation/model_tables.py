"""The report's tables on a language model's help, two further baselines, and the sampling floor."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.evaluation import baselines, helped
from benchmarks.evaluation.arms import Floats
from benchmarks.evaluation.edits import delete_words, replace_tokens
from benchmarks.evaluation.estimators import Scored, show, show_share
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.stored_model import stored_model
from benchmarks.evaluation.studies import FLOOR_SETTINGS, LARGE, SMALL, USUAL, chat_ids, stored
from benchmarks.evaluation.tables import Results, Rows

EDITS = {
    "clean": None,
    "20% of tokens replaced": replace_tokens(0.2),
    "15% of words deleted": delete_words(0.15),
}
SERVED = {"large-rivals": ("360M", LARGE), "usual": ("135M", SMALL), "german": ("360M, German", LARGE)}
WHOLE = SERVED | {
    "large-cold": ("360M, T=0.4", LARGE),
    "cold": ("135M, T=0.4", SMALL),
    "hot": ("135M, T=1", SMALL),
}
LONG_REPLY = 200

BASELINE_TOKENS = 100
BASELINE_THRESHOLD = 0.01  # a permutation test cannot afford 1e-4
REFERENCE_TEXTS = 2000


class ModelResults:
    def __init__(self, results: Results, prompts: list[str], folder: Path) -> None:
        self._replies = results.replies
        self._prompts = prompts
        self._folder = folder
        self._model = partial(stored_model, folder=folder)
        self.needed = cache(self._needed)

    def _needed(self, study: str, arm: str, edit: str, model: str | None) -> Floats:
        def compute() -> list[float]:
            replies = self._replies(study, arm)
            if model is None:
                return Scored.of(arm, replies, EDITS[edit]).tokens_to_detect.tolist()
            estimate = helped.layered_tokens if arm == "layered" else helped.gumbel_tokens
            return estimate(self._model(model), replies, EDITS[edit]).tolist()

        name = f"{study}, {arm}, {edit}, {Path(model or 'count').name}.json"
        return np.array(stored(self._folder / "needed" / name, compute))

    def tokens_to_detect(self) -> Rows:
        yield [
            "",
            "",
            "Gumbel",
            "Gumbel, helped",
            "count",
            "with the model",
            "over Gumbel",
            "over helped Gumbel",
        ]
        for study, (title, model) in SERVED.items():
            for edit in EDITS:
                arms = [(arm, helper) for arm in ("gumbel", "layered") for helper in (None, model)]
                gumbel, rival, count, ours = (self.needed(study, arm, edit, helper) for arm, helper in arms)
                lengths = (show(each, ".0f") for each in (gumbel, rival, count, ours))
                yield [title, edit, *lengths, show(ours / gumbel), show(ours / rival)]
        gumbel = self.needed("large-rivals", "gumbel", "clean", None)
        stand_in = self.needed("large-rivals", "layered", "clean", SMALL)
        yield [
            "360M",
            "clean, 135M stands in",
            "",
            "",
            "",
            show(stand_in, ".0f"),
            show(stand_in / gumbel),
            "",
        ]

    def whole_replies(self) -> Rows:
        yield [
            "",
            "replies",
            "with no model",
            "with the model",
            f"over {LONG_REPLY} tokens",
            "with no model",
            "with the model",
        ]
        for study, (title, model) in WHOLE.items():
            replies = self._replies(study, "layered")
            found = [self._found(replies, helper) for helper in (None, model)]
            is_long = np.array([len(reply.ids) > LONG_REPLY for reply in replies])
            long = [reply for reply, keep in zip(replies, is_long, strict=True) if keep]
            shares = [show_share(replies, hits) for hits in found]
            yield [
                title,
                str(len(replies)),
                *shares,
                str(len(long)),
                *(show_share(long, hits[is_long]) for hits in found),
            ]

    def floor(self) -> Rows:
        yield ["135M", f"replies over {LONG_REPLY} tokens", "found with no model", "with the model"]
        for setting in FLOOR_SETTINGS:
            replies = self._replies(f"floor, {setting}", "layered")
            long = [reply for reply in replies if len(reply.ids) > LONG_REPLY]
            shares = (show_share(long, self._found(long, helper)) for helper in (None, SMALL))
            yield [str(setting), str(len(long)), *shares]

    def baselines(self) -> Rows:
        human = [reply.ids for reply in self._replies("published", "unmarked")]

        def permutation_test(cost: Callable[[int, list[int]], float]) -> Callable[[Reply, list[int]], float]:
            def costs() -> list[float]:
                texts = [human[number % len(human)][:BASELINE_TOKENS] for number in range(REFERENCE_TEXTS)]
                return [cost(10**6 + number, text) for number, text in enumerate(texts)]

            reference = np.array(stored(self._folder / "needed" / f"{cost.__name__}.json", costs))
            return lambda reply, ids: baselines.permutation_p(cost(reply.key, ids), reference)

        def ours(reply: Reply, ids: list[int], model: str | None) -> float:
            return helped.detector(reply.key, model and self._model(model)).detect(ids).p_value

        def hu(reply: Reply, ids: list[int]) -> float:
            return baselines.likelihood_p(
                reply.key, ids, chat_ids(SMALL, self._prompts[reply.prompt]), SMALL, USUAL
            )

        detectors = {
            "layered, with no model": ("layered", partial(ours, model=None)),
            "layered, with the model": ("layered", partial(ours, model=SMALL)),
            "Kuditipudi et al., EXP": ("kuditipudi", permutation_test(baselines.plain_cost)),
            "Kuditipudi et al., EXP-edit": ("kuditipudi", permutation_test(baselines.alignment_cost)),
            "Hu et al., δ-reweight, with the model and the prompt": ("hu", hu),
        }
        yield [f"found in {BASELINE_TOKENS} tokens, at {BASELINE_THRESHOLD}", *EDITS]
        for title, (arm, p_value) in detectors.items():
            replies = self._replies("baselines", arm)
            cells = []
            for edit in EDITS.values():
                texts = [(edit(reply) if edit else reply.ids)[:BASELINE_TOKENS] for reply in replies]
                cells.append(
                    show_share(replies, [p <= BASELINE_THRESHOLD for p in map(p_value, replies, texts)])
                )
            yield [title, *cells]

    def _found(self, replies: list[Reply], model: str | None) -> np.ndarray:
        results = helped.detections(model and self._model(model), replies)
        return np.array([result.verdict == "watermarked" for result in results])
