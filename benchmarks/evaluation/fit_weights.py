"""Fits the factors of dipmark_vllm/detect/text_weights.py, on the replies that are kept for tuning.

A token's excess of green is noisy. So the target is its average over tokens that the sampler found alike.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from benchmarks.evaluation.arms import ARMS, Floats
from benchmarks.evaluation.essays import is_for_tuning
from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.studies import SMALL, STUDIES, run_study
from dipmark_vllm.detect.text_weights import FACTORS_FILE, features
from dipmark_vllm.detect.token_kinds import kinds_of
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.measure.capacity.prompts import read_prompts

TUNING_STUDIES = ("essays", "tuning", "essays-german")
RIDGE = 40.0  # in tokens: it draws a class that is seldom seen towards a factor of 1
BINS = 8
TOP_QUANTILE = 0.97  # of the tokens, which gets the highest weight


def fitted(replies: Sequence[Reply]) -> dict[str, list[float]]:
    layered = ARMS["layered"]
    excess = np.concatenate([layered.scores(reply.key, reply.ids) for reply in replies]) - layered.chance
    is_scored = np.isfinite(excess)
    target = torch.tensor(_smoothed(replies, excess, is_scored))

    ids = np.concatenate([reply.ids for reply in replies]).astype(np.uint32)
    starts = np.cumsum([0, *(len(reply.ids) for reply in replies)])
    classes = features(ids, kinds_of(load_tokenizer(SMALL), ids), starts)
    columns = {name: torch.tensor(column[is_scored].astype(int)) for name, column in classes.items()}
    logs = {name: torch.zeros(256, dtype=torch.float64, requires_grad=True) for name in columns}

    def expected() -> torch.Tensor:
        return sum(logs[name][column] for name, column in columns.items()).exp()

    def loss() -> torch.Tensor:
        optimiser.zero_grad()
        value = (expected() - target).square().sum() + RIDGE * sum(
            log.square().sum() for log in logs.values()
        )
        value.backward()
        return value

    optimiser = torch.optim.LBFGS(logs.values(), max_iter=200, line_search_fn="strong_wolfe")
    optimiser.step(loss)
    scale = expected().quantile(TOP_QUANTILE) ** (1 / len(logs))
    return {name: (log.exp() / scale).round(decimals=2).tolist() for name, log in logs.items()}


def _smoothed(replies: Sequence[Reply], excess: Floats, is_scored: np.ndarray) -> Floats:
    cells = np.zeros(is_scored.sum(), int)
    for fact in ("log_p", "disagreement"):
        values = np.concatenate([getattr(reply, fact) for reply in replies])[is_scored]
        cells = cells * BINS + np.quantile(values, np.arange(1, BINS) / BINS).searchsorted(values)
    return (np.bincount(cells, excess[is_scored]) / np.bincount(cells).clip(min=1))[cells]


def main(
    prompts: Annotated[Path, typer.Argument(exists=True, help="Those of the evaluation.")],
    folder: Annotated[Path, typer.Option(help="Where generations go.")] = Path("results/evaluation"),
) -> None:
    texts = [prompt.text for prompt in read_prompts(prompts)]
    studies = (study for study in STUDIES if study.name in TUNING_STUDIES)
    replies = [reply for study in studies for reply in run_study(study, texts, folder, 260)]
    save(fitted([reply for reply in replies if is_for_tuning(reply.prompt)]))


def save(factors: dict[str, list[float]]) -> None:
    rows = (f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in factors.items())
    FACTORS_FILE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    typer.run(main)
