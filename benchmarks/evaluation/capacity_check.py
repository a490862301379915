"""Whether `dipmark capacity` predicts prompts that it has not seen, with the shipped detector on text."""

from collections import defaultdict

import numpy as np

from benchmarks.evaluation.arms import ARMS
from benchmarks.evaluation.estimators import show_share
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.studies import SMALL
from benchmarks.evaluation.tables import TITLES, Results, Rows
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.measure.capacity.estimates import estimate
from dipmark_vllm.measure.capacity.observation import Observation, Observer

SPLITS = 200
CHECKED = ("hot", "usual", "cold", "one-key")


def observe(replies: list[Reply]) -> list[Observation]:
    tokenizer, observations = load_tokenizer(SMALL), []
    for reply in replies:
        key = DetectorKey("key", ARMS[reply.arm].watermark(reply.key), tokenizer)
        text = tokenizer.decode(reply.ids)
        observations.append(
            Observer(Detector((key,)), key).observe(reply.prompt, text, reply.ids, sum(reply.entropy))
        )
    return observations


def coverage(observations: list[Observation]) -> dict[str, list[bool]]:
    """By figure and random halving of the prompts: whether one half's interval held the other's value."""
    prompts, rng, held = sorted({o.prompt for o in observations}), np.random.default_rng(0), defaultdict(list)
    for _ in range(SPLITS):
        seen = set(rng.permutation(prompts)[: len(prompts) // 2])
        halves = ([o for o in observations if (o.prompt in seen) == side] for side in (True, False))
        (predicted, predicted_curves), (actual, actual_curves) = map(estimate, halves)
        for name, figure in predicted.items():
            if figure.low is not None and (value := actual[name].value) is not None:
                held[name].append(figure.low <= value <= (np.inf if figure.high is None else figure.high))
        for unit, curve in predicted_curves.items():
            pairs = zip(curve, actual_curves[unit], strict=False)
            held[f"detection by {unit}"] += [a.low <= b.value <= a.high for a, b in pairs if 0 < a.value < 1]
    return held


def capacity_check(results: Results) -> Rows:
    replies = [results.replies(study, "layered") for study in CHECKED]
    observed = [observe(each) for each in replies]
    columns = [coverage(each) for each in observed]
    yield [
        "unseen half inside the interval",
        *(TITLES[study] + ", one key" * (study == "one-key") for study in CHECKED),
    ]
    for name in dict.fromkeys(name for column in columns for name in column):
        yield [
            name,
            *(f"{np.mean(column[name]):.0%}" if column[name] else "not reached" for column in columns),
        ]
    detected = ([o.detected for o in each] for each in observed)
    yield ["whole replies that `dipmark detect` finds", *map(show_share, replies, detected)]
