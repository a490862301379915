"""Detection with a model, as a share of the speed of the model's own pass: python -m benchmarks.model_speed

The pass reads the same tokens in the same pieces. By URL it is the same requests, with nothing done to the
answers.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import torch
import typer

from benchmarks.texts import corpus
from benchmarks.timing import race
from dipmark_vllm import Detector
from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.launch.device import CPU_MODEL
from dipmark_vllm.launch.local_server import local_server
from dipmark_vllm.models import open_model
from dipmark_vllm.models.base import RIVALS

SIZES = {"one text of 200 tokens": (1, 200), "20 texts of 200": (20, 200), "one text of 5,000": (1, 5000)}
_PIECE = 1024


def local_pass(network: torch.nn.Module, texts: Sequence[list[int]]) -> None:
    at_once = max(_PIECE // len(texts[0]), 1)
    with torch.inference_mode():
        for batch in torch.tensor(texts, device=network.device).split(at_once):
            for piece in batch.split(_PIECE, dim=1):
                network(piece, use_cache=False).logits[0, 0, 0].item()  # waits for a GPU


def remote_pass(http: httpx.Client, model: str, texts: Sequence[list[int]]) -> None:
    def ask(ids: list[int]) -> None:
        body = {"model": model, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": RIVALS}
        http.post("/v1/completions", json=body).raise_for_status()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(ask, [ids[at : at + _PIECE] for ids in texts for at in range(0, len(ids), _PIECE)]))


def compare(
    title: str, detector: Detector, own_pass: Callable[[list[list[int]]], None], repeats: int
) -> None:
    tokenizer = detector.keys[0].tokenizer
    ids = tokenizer.encode(" ".join(corpus("English")[:100_000].split()), add_special_tokens=False).ids
    for size, (count, length) in SIZES.items():
        lists = [ids[first : first + length] for first in range(0, count * length, length)]
        texts = tokenizer.decode_batch(lists)
        readings = sum(len(subject.readings) for subject in detector.batch(texts).subjects.values()) / count
        seconds = race(repeats, own=partial(own_pass, lists), ours=partial(detector.detect_batch, texts))
        speed = f"{count * length / seconds['ours']:,.0f} tokens/s"
        print(
            f"{title}, {size}: {seconds['own'] / seconds['ours']:.0%}, {speed}, {readings:.1f} "
            "readings a text"
        )


def main(model: str = CPU_MODEL, repeats: int = 4, local_only: bool = False) -> None:
    with TemporaryDirectory() as scratch:
        config = Path(scratch, "dipmark.toml")
        create_config(config, model)
        local = open_model(model)
        compare(
            "Local", Detector.from_config(config, model=local), partial(local_pass, local.network), repeats
        )
        if local_only:
            return
        with (
            local_server(config, config.with_name("server.log"), [model]) as (url, _),
            httpx.Client(base_url=url, timeout=600) as http,
        ):
            compare(
                "By URL", Detector.from_config(config, model=url), partial(remote_pass, http, model), repeats
            )


if __name__ == "__main__":
    typer.run(main)
