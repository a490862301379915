"""The tables of Wu et al. (ICML 2024, arXiv 2310.07710), measured again beside their values."""

from dataclasses import replace

import numpy as np
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import BLEU
from scipy.stats import norm

from benchmarks.evaluation.arms import ARMS, Floats
from benchmarks.evaluation.edits import replace_tokens
from benchmarks.evaluation.estimators import Scored, auc, ratio, show, show_share, weights
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.tables import Rows
from benchmarks.evaluation.tasks import TASK_ARMS

NULL_KEYS = 40  # under which each unmarked text is scored
THRESHOLDS = (1.073, 1.517)  # of Φ·√n, for false-alarm rates of at most 10% and 1%
PAPER = "paper, α 0.45"
TRUE_POSITIVES = {
    PAPER: ("100%", "97.9%"),
    "paper, α 0.5": ("100%", "98.3%"),
    "green, γ 0.5": ("100%", "99.8%"),
}
FALSE_POSITIVES = ("5.5%", "0.8%")
FALSE_ALARMS = {0.1: ("11.2%", "2.6%"), 0.05: ("6.8%", "2%"), 0.01: ("2.4%", "4 of 500")}  # z-test, bound
AUCS = {PAPER: (0.9990, 0.9859, 0.9515, 0.8060), "green, γ 0.5": (0.9990, 0.9883, 0.9521, 0.8033)}


def _phi_root_n(scored: Scored) -> Floats:
    return scored.signal / np.sqrt(scored.counts.clip(1))


def _null(replies: list[Reply], arm: str, keys: int) -> list[Reply]:
    unmarked = [reply for reply in replies if reply.arm == "unmarked"]
    return [replace(r, arm=arm, key=10**6 + r.prompt * keys + key) for r in unmarked for key in range(keys)]


def error_rates(replies: list[Reply]) -> Rows:
    yield ["", *(heading for z in THRESHOLDS for heading in (f"Φ > {z}/√n", "published"))]
    for arm, published in TRUE_POSITIVES.items():
        scored = Scored.of(arm, replies)
        rates = (show_share(scored.replies, _phi_root_n(scored) > z) for z in THRESHOLDS)
        yield [
            f"true positives, {arm}",
            *(cell for pair in zip(rates, published, strict=True) for cell in pair),
        ]
    null = Scored.of(PAPER, _null(replies, PAPER, NULL_KEYS))
    rates = (show(ratio(null.replies, _phi_root_n(null) > z), ".2%") for z in THRESHOLDS)
    yield [
        "false positives, paper",
        *(cell for pair in zip(rates, FALSE_POSITIVES, strict=True) for cell in pair),
    ]


def false_alarms(replies: list[Reply]) -> Rows:
    null = Scored.of(PAPER, _null(replies, PAPER, NULL_KEYS))
    z_test = norm.sf(2 * _phi_root_n(null))
    every = Scored(PAPER, null.replies, [ARMS[PAPER].green(reply.key, reply.ids) for reply in null.replies])
    yield ["declared", "z-test, repeats scored", "z-test", "published", "bound", "published"]
    for level, (published_z, published_bound) in FALSE_ALARMS.items():
        alarms = norm.sf(2 * _phi_root_n(every)) < level, z_test < level, null.detected(level)
        repeats, z, bound = (show(ratio(null.replies, hits), ".2%") for hits in alarms)
        yield [f"{level:.0%}", repeats, z, published_z, bound, published_bound]


def edits(replies: list[Reply]) -> Rows:
    shares = (0, 0.1, 0.2, 0.3)
    yield ["AUC, by tokens replaced", *(f"{share:.0%}" for share in shares)]
    for arm, published in AUCS.items():
        cells = []
        for share in shares:
            marked, null = (
                Scored.of(arm, each, replace_tokens(share)) for each in (replies, _null(replies, arm, 1))
            )
            cells.append(
                show(auc(_phi_root_n(marked), _phi_root_n(null), [r.prompt for r in null.replies]), ".3f")
            )
        yield [arm, *cells]
        yield ["published", *(f"{value:.3f}" for value in published)]


def top_five(replies: list[Reply]) -> Rows:
    """The distribution that marking through top logprobs samples from, without a request a token."""
    yield ["200 tokens", "texts", "detected at 1e-2", "published"]
    for arm, published in ((PAPER, "97 of 100"), ("layered", "")):
        scored = Scored.of(arm, replies).cut(200)
        yield [arm, str(len(scored.replies)), show_share(scored.replies, scored.detected(0.01)), published]


def task_scores(tasks: dict[str, dict[str, list[str]]]) -> Rows:
    translation, summary = tasks["translation"], tasks["summary"]
    bleu, rouge = BLEU(), RougeScorer(["rougeL"], use_stemmer=True)

    def scores(arm: str) -> np.ndarray:
        counts = np.array(bleu._extract_corpus_statistics(translation[arm], [translation["reference"]]))
        bleus = [
            bleu._compute_score_from_stats(row.tolist()).score for row in weights(range(len(counts))) @ counts
        ]
        f1 = [
            rouge.score(*pair)["rougeL"].fmeasure
            for pair in zip(summary["reference"], summary[arm], strict=True)
        ]
        return np.array([bleus, 100 * weights(range(len(f1))) @ f1 / len(f1)])

    yield [
        "",
        f"BLEU, {len(translation['reference'])} sentences",
        f"ROUGE-L, {len(summary['reference'])} texts",
    ]
    unmarked = scores("unmarked")
    yield ["unmarked", *(show(draws, ".1f") for draws in unmarked)]
    for arm in TASK_ARMS[1:]:
        yield [arm, *(show(draws, "+.1f") for draws in scores(arm) - unmarked)]
