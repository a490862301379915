"""Detection speed through the library, the command and HTTP, beside vLLM's and Transformers' detectors.

python -m benchmarks.detection

Each figure is the best of `--repeats` rounds, in which the contenders take turns.
"""

import json
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import typer

from dipmark_vllm.detect import Detector
from dipmark_vllm.keys.edits import create_config
from tests.texts import corpus, marked_ids, word_tokens

COMMAND = (sys.executable, "-m", "dipmark_vllm")
_TRANSFORMERS_TEXTS = 10  # it draws a permutation of the vocabulary a token, so a sample is timed
# A child inherits its parent's peak memory, so a small parent starts the command and reports it.
_PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, "
    "stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def race(repeats: int, **contenders: Callable[[], object]) -> dict[str, float]:
    seconds = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds


def detect_command(path: Path) -> None:
    subprocess.run(
        [*COMMAND, "detect", "--json", path], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )


def peak_mib(path: Path) -> float:
    return (
        int(subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY, *COMMAND, "detect", "--json", path]))
        / 1024
    )


@contextmanager
def verifier() -> Iterator[httpx.Client]:
    with subprocess.Popen(
        [*COMMAND, "verifier", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout
            with httpx.Client(base_url=process.stdout.readline().split()[-1], timeout=600) as client:
                yield client
        finally:
            process.terminate()


def from_ids(detector: Detector, kinds: dict[str, list[list[int]]], repeats: int) -> None:
    import torch
    from transformers import GPT2Config, WatermarkDetector, WatermarkingConfig
    from vllm.v1.watermarking.gumbel import GumbelWatermarkDetector

    gumbel = GumbelWatermarkDetector(key=42)
    model = GPT2Config(vocab_size=detector.keys[0].tokenizer.get_vocab_size(), bos_token_id=0, eos_token_id=0)
    green_list = WatermarkDetector(model, "cpu", WatermarkingConfig())
    for kind, ids in kinds.items():
        sample = ids[:_TRANSFORMERS_TEXTS]
        seconds = race(
            repeats,
            many=lambda ids=ids: list(detector.detect_many(ids)),
            each=lambda ids=ids: [detector.detect(one) for one in ids],
            vllm=lambda ids=ids: [gumbel.detect(one) for one in ids],
        )
        sampled = race(1, run=lambda sample=sample: green_list(torch.tensor(sample)))["run"]
        print(
            f"{kind:7} detect_many {seconds['many']:.3f} s, {seconds['vllm'] / seconds['many']:.1f} × vLLM's "
            f"({seconds['vllm']:.2f} s); a loop over detect {seconds['each']:.2f} s; "
            f"Transformers {sampled * len(ids) / len(sample):.0f} s, scaled from {len(sample)} texts"
        )


def from_text(detector: Detector, kind: str, texts: list[str], file: Path, repeats: int) -> None:
    tokenizer = detector.keys[0].tokenizer
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    thousands = [texts[first : first + 1000] for first in range(0, len(texts), 1000)]
    with verifier() as http:
        seconds = race(
            repeats,
            plain=lambda: [len(tokenizer.encode_batch(part, add_special_tokens=False)) for part in thousands],
            fast=lambda: [
                len(tokenizer.encode_batch_fast(part, add_special_tokens=False)) for part in thousands
            ],
            library=lambda: deque(detector.detect_many(texts), 0),
            command=lambda: detect_command(file),
            HTTP=lambda: [
                http.post("/v1/watermark/detect", json={"texts": part}).raise_for_status()
                for part in thousands
            ],
        )
    plain, fast = seconds.pop("plain"), seconds.pop("fast")
    print(f"{kind}: the tokenizer's encode_batch takes {plain:.2f} s, and encode_batch_fast {fast:.2f} s")
    for name, taken in seconds.items():
        print(f"  {name:8}{taken:6.2f} s: {plain / taken:.0%} and {fast / taken:.0%} of their speeds")


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    texts: int = 1000,
    tokens: int = 260,
    bulk: int = 50_000,
    repeats: int = 2,
) -> None:
    if not (prose := corpus("English")):
        sys.exit("The human text comes from Debian's package `fortunes`: install it.")
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"DIPMARK_CONFIG": str(folder / "dipmark.toml"), "XDG_CACHE_HOME": scratch}
        create_config(folder / "dipmark.toml", model)
        (folder / "short.txt").write_text(prose[:1000])
        first = race(1, run=lambda: detect_command(folder / "short.txt"))["run"]
        later = race(repeats, run=lambda: detect_command(folder / "short.txt"))["run"]
        print(f"One short file: {later:.2f} s ({first:.2f} s the first time, which checks the fingerprint)")

        detector = Detector.from_config()
        key = detector.keys[0]
        ids = key.tokenizer.encode(prose, add_special_tokens=False).ids
        kinds = {
            "human": [
                ids[at : at + tokens] for at in islice(cycle(range(0, len(ids) - tokens, tokens)), texts)
            ],
            "marked": marked_ids(key.watermark, word_tokens(key.tokenizer), (texts, tokens)).tolist(),
        }
        print(
            f"\n{bulk:,} texts of {tokens} tokens from text, passage search on; the command's start-up counts"
        )
        for kind, replies in kinds.items():
            many = list(islice(cycle(key.tokenizer.decode_batch(replies)), bulk))
            from_text(detector, kind, many, folder / "bulk.jsonl", repeats)
        (folder / "fewer.jsonl").write_text(
            "".join((folder / "bulk.jsonl").read_text().splitlines(True)[: bulk // 10])
        )
        fewer, more = peak_mib(folder / "fewer.jsonl"), peak_mib(folder / "bulk.jsonl")
        print(f"Command's peak memory: {fewer:.0f} MiB for {bulk // 10:,} texts, {more:.0f} MiB for {bulk:,}")

        print(f"\n{texts:,} texts of {tokens} tokens from ids, passage search on")
        from_ids(detector, kinds, repeats)


if __name__ == "__main__":
    typer.run(main)
