"""The whole step of vLLM's real sampler on a GPU: python -m benchmarks.sampler_step

Every cell is the median GPU time / host time in microseconds. A matrix product runs ahead of each step, as
a forward pass would, so the host's time hides behind it and the logits are not in the cache.
"""

import argparse
import hashlib
import json
import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import vllm
from pydantic import SecretStr
from vllm.v1.watermarking.gpu_sampler import GPUWatermarkSampler
from vllm.v1.watermarking.gumbel import GumbelWatermarker
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState
from vllm.v1.worker.gpu.sample.sampler import Sampler

from benchmarks.device import has_gpu
from dipmark_vllm.keys.config import Key, KeyConfig
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import stamp
from dipmark_vllm.plugin.engine.marking import HeldKeys, Marking
from dipmark_vllm.plugin.engine.sampler import MarkingSampler
from dipmark_vllm.plugin.processor import DipmarkProcessor
from dipmark_vllm.plugin.vllm_internals.rig import SamplerRig

DEVICE = torch.device("cuda" if has_gpu() else "cpu")  # a test builds the rigs on a CPU
ENGINE_CONFIG = SimpleNamespace(speculative_config=None, reasoning_config=None)
TRUNCATIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k+p": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
}
ARMS = (
    "unmarked",
    "no-op",
    "gumbel",
    "entry layered",
    "entry paper",
    "serve layered",
    "serve paper",
    "recipe",
)
WARM_UP, STEPS = 3, 15


class Cell(NamedTuple):
    vocab: int
    truncation: str
    rows: str
    batch: int
    history: int = 256
    marked: str = "all"


def cells(vocab: int) -> Iterator[Cell]:
    yield from (Cell(vocab, *each) for each in product(TRUNCATIONS, ("peaked", "flat"), (1, 32, 256)))


def mixed_cells(vocab: int) -> Iterator[Cell]:
    for truncation, batch in product(("none", "top-p"), (256, 32, 1)):
        if batch > 1:
            yield Cell(vocab, truncation, "peaked", batch, marked="half")
            yield Cell(vocab, truncation, "peaked", batch, marked="one")
        yield Cell(vocab, truncation, "peaked", batch, history=32_000)


class DoNothing(LogitsProcessor):
    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        return logits


class PapersRecipe(LogitsProcessor):
    """A permutation of the whole vocabulary for every row, seeded by a hash of its context."""

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        orders = []
        for context in enumerate(ctx.input_ids.tolist()):
            seed = int.from_bytes(hashlib.sha256(repr(context).encode()).digest()[:7])
            generator = torch.Generator(DEVICE).manual_seed(seed)
            orders.append(torch.randperm(logits.shape[1], generator=generator, device=DEVICE))
        order = torch.stack(orders)
        cumulative = logits.softmax(1).gather(1, order).cumsum(1)
        f = (cumulative - 0.45).relu() + (cumulative - 0.55).relu()
        return logits.scatter_(1, order, f.diff(prepend=torch.zeros_like(f[:, :1])).relu().log())


@cache
def keyring_of(arm: str) -> Keyring:
    key = Key(
        secret=SecretStr("5a" * 16), scheme="paper" if "paper" in arm else "layered", tokenizer="unused"
    )
    return Keyring.select(KeyConfig(format=1, active=["key"], keys={"key": key}))


def make_sampler(arm: str, states: LogitsProcRequestState, **arguments: Any) -> Sampler:
    if arm == "gumbel":
        return GPUWatermarkSampler(GumbelWatermarker(42), **arguments)
    path, _, scheme = arm.partition(" ")
    if not scheme:
        processors = {"unmarked": [], "no-op": [DoNothing], "recipe": [PapersRecipe]}[arm]
        return Sampler(
            custom_logits_processors=[make(ENGINE_CONFIG, states) for make in processors], **arguments
        )
    keyring = keyring_of(arm)
    marking = Marking(HeldKeys(keyring.config), partial(policy.decide, keyring=keyring))
    processor = DipmarkProcessor(ENGINE_CONFIG, states, marking)
    sampler = Sampler(custom_logits_processors=[processor], **arguments)
    return MarkingSampler(sampler, processor) if path == "serve" else sampler


def make_logits(cell: Cell) -> list[torch.Tensor]:
    """Peaked rows follow Zipf's law with exponents from 1.3 to 3.3; flat rows are standard normal."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    uniform, normal = (
        partial(draw, device=DEVICE, generator=generator) for draw in (torch.rand, torch.randn)
    )
    batches = []
    for _ in range(3):
        logits = normal(cell.batch, cell.vocab)
        if cell.rows == "peaked":
            ranks = uniform(cell.batch, cell.vocab).argsort(1) + 1.0
            logits = 20 - (1.3 + 2 * uniform(cell.batch, 1)) * ranks.log() + 0.5 * logits
        batches.append(logits.bfloat16())
    return batches


@cache
def make_replies(vocab: int, batch: int, history: int) -> list[list[int]]:
    return np.random.default_rng(0).integers(0, vocab, (batch, history + WARM_UP + STEPS)).tolist()


def make_rig(arm: str, cell: Cell) -> SamplerRig:
    params = []
    for row in range(cell.batch):
        marked = {"all": True, "half": row % 2 == 0, "one": row == 0}[cell.marked]
        params.append(vllm.SamplingParams(watermarking=marked, **TRUNCATIONS[cell.truncation]))
        stamp(params[-1], policy.decide(params[-1], keyring_of(arm)))
    replies = make_replies(cell.vocab, cell.batch, cell.history)
    rig = SamplerRig(ENGINE_CONFIG, params, replies, cell.vocab, DEVICE, partial(make_sampler, arm))
    rig.positions -= WARM_UP + STEPS
    return rig


def time_steps(rig: SamplerRig, batches: list[torch.Tensor], ahead: torch.Tensor) -> tuple[float, float]:
    gpu, host = [], []
    for step in range(WARM_UP + STEPS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        rig.positions += 1  # a new texture key every step
        torch.mm(torch.mm(ahead, ahead), ahead)
        start.record()
        began = time.perf_counter()
        rig.next_tokens(batches[step % len(batches)])
        host.append(1e6 * (time.perf_counter() - began))
        end.record()
        torch.cuda.synchronize()
        gpu.append(1e3 * start.elapsed_time(end))
    return float(np.median(gpu[WARM_UP:])), float(np.median(host[WARM_UP:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--mixed", action="store_true", help="long histories, and partly marked batches")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    machine = f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, Triton {triton.__version__}"
    print(machine, "| " + " | ".join((*Cell._fields, *ARMS)) + " |", sep="\n\n")
    ahead, results = torch.randn(8192, 8192, device=DEVICE, dtype=torch.bfloat16) / 90, []
    for cell in (mixed_cells if options.mixed else cells)(options.vocab):
        batches = make_logits(cell)
        # The recipe is slow, and alike in every cell.
        has_recipe = cell == Cell(151_936, "none", "peaked", cell.batch)
        times = {
            arm: time_steps(make_rig(arm, cell), batches, ahead) for arm in ARMS[: None if has_recipe else -1]
        }
        results.append({**cell._asdict(), **times})
        columns = (*map(str, cell), *(f"{gpu:.0f} / {host:.0f}" for gpu, host in times.values()))
        print("| " + " | ".join(columns) + " |", flush=True)
        if options.json:
            options.json.write_text(json.dumps({"machine": machine, "cells": results}))


if __name__ == "__main__":
    main()
