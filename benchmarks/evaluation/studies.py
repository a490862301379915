"""The grid of generations, most important first, and its store: one file a batch, so a run resumes."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.evaluation.arms import ARMS, secret
from benchmarks.evaluation.decoder import load_model
from benchmarks.evaluation.generate import Reply, Setting, generate

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
HOT, USUAL, COLD = Setting(1.0), Setting(0.7, 0.9), Setting(0.4)
BATCH_ROWS = 200
SHORT_PROMPT = 90  # tokens; longer prompts cost the most, and seldom ask for a long reply
MAIN_ARMS = {"unmarked": 1, "layered": 2, "gumbel": 2, "paper": 1, "synthid": 1, "green": 1}
PUBLISHED_ARMS = {"unmarked": 1, "paper, α 0.45": 1, "paper, α 0.5": 1, "green, γ 0.5": 1}


@dataclass(frozen=True)
class Study:
    name: str
    setting: Setting
    samples: dict[str, int]  # replies to each prompt, by arm
    every: int = 1  # which prompts are used
    model: str = SMALL
    one_key: bool = False
    may_end: bool = True
    is_german: bool = False
    longest_prompt: float = math.inf
    long_in: "Study | None" = None  # only the prompts whose replies there all reached the limit of tokens


ESSAYS = Study("essays", USUAL, {"layered": 2}, model=LARGE, longest_prompt=SHORT_PROMPT)
STUDIES = [
    Study("usual", USUAL, MAIN_ARMS),
    Study("cold", COLD, MAIN_ARMS),
    Study("hot", HOT, MAIN_ARMS),
    Study("published", HOT, PUBLISHED_ARMS, 2, may_end=False),
    Study("large", USUAL, dict.fromkeys(["unmarked", "layered", "gumbel", "paper"], 1), 2, LARGE),
    Study("one-key", USUAL, dict.fromkeys(MAIN_ARMS, 2), 4, one_key=True),
    Study("variants", USUAL, {arm: 1 for arm in ARMS if arm.startswith("layered,")}, 5),
    Study("top-five", Setting(1.0, top_k=5), {"paper, α 0.45": 1, "layered": 1}, 5, may_end=False),
    Study("large-rivals", USUAL, {"layered": 2, "gumbel": 2}, model=LARGE),
    Study("large-cold", COLD, {"layered": 1}, 2, LARGE),
    Study("german", USUAL, {"layered": 2, "gumbel": 2}, model=LARGE, is_german=True),
    ESSAYS,
    Study("essays-hot", HOT, {"layered": 1}, 2, LARGE, longest_prompt=SHORT_PROMPT),
    Study("essays-largest", USUAL, {"layered": 1}, 4, LARGEST, longest_prompt=SHORT_PROMPT),
    Study("essays-german", USUAL, {"layered": 2}, model=LARGE, is_german=True),
    Study("tuning", USUAL, {"layered": 4}, 5, longest_prompt=SHORT_PROMPT),
    Study("dual-key", USUAL, {"gumbel": 1, "dual-key": 1}, model=LARGE, longest_prompt=SHORT_PROMPT),
    Study("baselines", USUAL, dict.fromkeys(["layered", "kuditipudi", "hu"], 1), 2, may_end=False),
]
FLOOR_SETTINGS = [
    Setting(0.3),
    Setting(1.0, 0.4),
    Setting(1.0, 0.5),
    Setting(1.0, min_p=0.4),
    Setting(0.6, 0.8),
]
STUDIES += [Study(f"floor, {setting}", setting, {"layered": 1}, long_in=ESSAYS) for setting in FLOOR_SETTINGS]

GERMAN_PROMPTS = [
    form.format(topic)
    for form in (
        "Schreibe einen kurzen Aufsatz über {}.",
        "Erkläre einem Kind etwas über {}. Antworte auf Deutsch.",
        "Schreibe einen Brief an eine Freundin über {}.",
        "Erzähle auf Deutsch eine Geschichte über {}.",
        "Was sollte jeder über {} wissen? Antworte auf Deutsch.",
    )
    for topic in (
        *("den Winter", "das Meer", "die Eisenbahn", "den Wald", "die Schule"),
        *("das Kochen", "die Musik", "den Fußball", "die Stadt Berlin", "das Reisen"),
    )
]

model_named = lru_cache(1)(load_model)
tokenizer_named = lru_cache(None)(AutoTokenizer.from_pretrained)


def chat_ids(model: str, prompt: str) -> list[int]:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer_named(model).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def stored(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON at `path`, computed first if no earlier run finished it."""
    if not path.exists():
        started = time.process_time()
        torch.manual_seed(int.from_bytes(secret(f"{path.parent.name}/{path.name}")[:4]))
        text = json.dumps(compute())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_text(text)
        path.with_suffix(".part").replace(path)
        print(f"{path}: {time.process_time() - started:.0f} s of CPU", flush=True)
    return json.loads(path.read_text())


def run_study(study: Study, prompts: list[str], folder: Path, max_tokens: int) -> list[Reply]:
    prompts = GERMAN_PROMPTS if study.is_german else prompts
    ids = {number: chat_ids(study.model, prompts[number]) for number in range(0, len(prompts), study.every)}
    ids = {number: tokens for number, tokens in ids.items() if len(tokens) <= study.longest_prompt}
    if study.long_in:
        earlier = run_study(study.long_in, prompts, folder, max_tokens)
        ended = {reply.prompt for reply in earlier if len(reply.ids) < max_tokens}
        ids = {reply.prompt: ids[reply.prompt] for reply in earlier if reply.prompt not in ended}
    by_length = sorted(ids, key=lambda number: len(ids[number]))  # little padding within a batch
    size = BATCH_ROWS // sum(study.samples.values())

    def batch(first: int) -> list[dict[str, Any]]:
        replies = [
            Reply(
                arm,
                0 if study.one_key else 1 + sample + 16 * (number if ARMS[arm].key_per_reply else first),
                number,
            )
            for arm, samples in study.samples.items()
            for sample in range(samples)
            for number in by_length[first : first + size]
        ]
        rows = [ids[reply.prompt] for reply in replies]
        generate(model_named(study.model), replies, rows, study.setting, max_tokens, study.may_end)
        return [asdict(reply) for reply in replies]

    files = (
        stored(folder / study.name / f"{first}.json", partial(batch, first))
        for first in range(0, len(ids), size)
    )
    return [Reply(**fields) for file in files for fields in file]
