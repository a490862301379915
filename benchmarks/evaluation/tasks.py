"""The paper's task check with T5-small: BLEU on translation and ROUGE on summaries.

The references are human-written and are read from a Debian system: the German messages of a few
programs, and the one-line synopsis that goes with each installed package's description.
"""

import gettext
import random
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import WatermarkingConfig

from benchmarks.evaluation.arms import ARMS, Dipmark
from benchmarks.evaluation.rewrites import T5, seq2seq_named
from benchmarks.evaluation.studies import stored, tokenizer_named
from dipmark_vllm.adapters.transformers import DipmarkConfig

TASK_ARMS = ("unmarked", "layered", "paper", "green")
CATALOGS = ("apt", "bash", "coreutils", "dpkg", "git", "gtk30-properties")
BATCH_ROWS = 50  # each batch has a key of its own

Example = tuple[str, str]  # the model's input, and the reference


def translations() -> list[Example]:
    found = [path for name in CATALOGS if (path := gettext.find(name, "/usr/share/locale", ["de"]))]
    messages: dict[Any, str] = {}
    for path in found:
        with open(path, "rb") as file:
            messages |= gettext.GNUTranslations(file)._catalog
    return [
        (f"translate English to German: {english.strip()}", german.strip())
        for english, german in messages.items()
        if isinstance(english, str)
        and 10 <= len(english.split()) <= 30
        and not set(english.strip()) & set("%\n<-_")
    ]


def summaries() -> list[Example]:
    listing = subprocess.check_output(["dpkg-query", "-W", "-f", "${Description}\f"], text=True)
    synopses = {
        " ".join(body.split()[:80]): synopsis
        for synopsis, _, body in (entry.partition("\n") for entry in listing.split("\f"))
    }
    return [
        (f"summarize: {body}", synopsis) for body, synopsis in synopses.items() if len(body.split()) >= 30
    ]


def run_tasks(folder: Path, limit: int) -> dict[str, dict[str, list[str]]]:
    """For each task, the references and each arm's outputs."""
    results = {}
    for name, source in {"translation": translations, "summary": summaries}.items():
        examples = stored(folder / name / "examples.json", partial(_choose, source(), limit))
        inputs = [text for text, _ in examples]
        results[name] = {"reference": [reference for _, reference in examples]} | {
            arm: stored(folder / name / f"{arm}.json", partial(_outputs, arm, inputs)) for arm in TASK_ARMS
        }
    return results


def _choose(examples: list[Example], limit: int) -> list[Example]:
    return sorted(random.Random(0).sample(examples, min(limit, len(examples))), key=lambda pair: len(pair[0]))


@torch.inference_mode()
def _outputs(name: str, inputs: list[str]) -> list[str]:
    tokenizer, arm, outputs = tokenizer_named(T5), ARMS[name], []
    for key in range(0, len(inputs), BATCH_ROWS):
        mark = WatermarkingConfig(hashing_key=15485863 + key) if name == "green" else None
        if isinstance(arm, Dipmark):
            mark = DipmarkConfig(str(key), arm.watermark(key))
        batch = tokenizer(inputs[key : key + BATCH_ROWS], return_tensors="pt", padding=True)
        ids = seq2seq_named(T5).generate(**batch, do_sample=True, max_new_tokens=56, watermarking_config=mark)
        outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
    return outputs
