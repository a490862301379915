"""`generate` in Transformers, marked over unmarked: python -m benchmarks.adapter

It runs on a GPU if there is one.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.device import has_gpu
from benchmarks.timing import race
from dipmark_vllm.adapters.transformers import DipmarkConfig
from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.launch.device import CPU_MODEL


def main(model: str = CPU_MODEL, tokens: int = 64, repeats: int = 3) -> None:
    device = "cuda" if has_gpu() else "cpu"
    network = AutoModelForCausalLM.from_pretrained(model).to(device)
    with TemporaryDirectory() as scratch:
        create_config(Path(scratch, "dipmark.toml"), model)
        mark = DipmarkConfig.from_config(
            Path(scratch, "dipmark.toml"), tokenizer=AutoTokenizer.from_pretrained(model)
        )
    for batch in (1, 32):
        prompts = torch.randint(100, 10_000, (batch, 16), device=device)
        sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0}
        generate = partial(
            network.generate, prompts, min_new_tokens=tokens, max_new_tokens=tokens, **sampling
        )
        seconds = race(repeats, unmarked=generate, marked=partial(generate, watermarking_config=mark))
        print(f"{device}, batch {batch}: {seconds['unmarked'] / seconds['marked']:.2f} of the unmarked speed")


if __name__ == "__main__":
    typer.run(main)
