"""Detection speed through the library, the command and HTTP, beside vLLM's and Transformers' detectors.

python -m benchmarks.detection

Each figure is the best of `--repeats` rounds, in which the contenders take turns.
"""

import json
import os
import subprocess
import sys
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import typer
from tokenizers import Tokenizer

from benchmarks.processes import verifier
from benchmarks.texts import corpus, marked_ids, word_tokens
from benchmarks.timing import detect_command, peak_mib, race
from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.texts import MAX_LENGTH
from dipmark_vllm.keys.edits import add_keys, create_config

MANY_KEYS = 36
_TRANSFORMERS_TEXTS = 10  # it draws a permutation of the vocabulary a token, so a sample is timed
_BARE_START = "import numpy, sys, tokenizers; tokenizers.Tokenizer.from_file(sys.argv[1])"


def cut(tokenizer: Tokenizer, text: str, count: int, tokens: int) -> list[list[int]]:
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    return [ids[at : at + tokens] for at in islice(cycle(range(0, len(ids) - tokens, tokens)), count)]


def short_file(folder: Path, repeats: int) -> None:
    file = folder / "short.txt"
    file.write_text(corpus("English")[:1000])
    bare = [sys.executable, "-c", _BARE_START, *(folder / "tokenizers").glob("*.json")]
    seconds = race(
        3 * repeats, bare=partial(subprocess.run, bare, check=True), ours=partial(detect_command, file)
    )
    ratio = seconds["ours"] / seconds["bare"]
    print(
        f"One short file: {seconds['ours']:.2f} s, {ratio:.2f} × starting Python with NumPy and the tokenizer"
    )


def many_keys(config: Path, texts: list[str], repeats: int) -> None:
    detector = Detector.from_config(config)
    single = replace(detector, keys=detector.keys[:1])
    seconds = race(
        repeats,
        one=lambda: deque(single.detect_many(texts), 0),
        many=lambda: deque(detector.detect_many(texts), 0),
    )
    print(f"{len(detector.keys)} keys take {seconds['many'] / seconds['one']:.2f} × as long as one")


def memory(folder: Path, many: Path) -> None:
    file = folder / "long.txt"
    for language, length in (("English", 2_000_000), ("English", MAX_LENGTH), ("Chinese", MAX_LENGTH)):
        text = corpus(language)
        file.write_text((text * (1 + length // len(text)))[:length], "utf-8")
        peaks = (
            f"{peak_mib(file):,.0f} MiB with one key, {peak_mib(file, '--config', many):,.0f} with "
            f"{MANY_KEYS}"
        )
        print(f"{length:,} characters of {language}: {peaks}", flush=True)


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
    with verifier(os.environ["DIPMARK_CONFIG"]) as service:
        seconds = race(
            repeats,
            fast=lambda: [
                len(tokenizer.encode_batch_fast(part, add_special_tokens=False)) for part in thousands
            ],
            library=lambda: deque(detector.detect_many(texts), 0),
            command=lambda: detect_command(file),
            HTTP=lambda: [
                service.http.post("/v1/watermark/detect", json={"texts": part}).raise_for_status()
                for part in thousands
            ],
        )
    fast = seconds.pop("fast")
    shares = ", ".join(f"{name} {fast / taken:.0%}" for name, taken in seconds.items())
    print(
        f"{kind}: of the speed of encode_batch_fast ({len(texts) / fast:,.0f} texts/s): {shares}", flush=True
    )


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    texts: int = 1000,
    tokens: int = 260,
    bulk: int = 50_000,
    repeats: int = 2,
) -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"DIPMARK_CONFIG": str(folder / "dipmark.toml"), "XDG_CACHE_HOME": scratch}
        many = folder / "many.toml"
        for config in (folder / "dipmark.toml", many):
            create_config(config, model)
        for _ in range(MANY_KEYS - 1):
            add_keys(many, activate=True)
        short_file(folder, repeats)

        detector = Detector.from_config()
        key = detector.keys[0]
        wrapped = corpus("English")  # its hard line breaks get it a second reading
        kinds = {
            "clean": cut(key.tokenizer, " ".join(wrapped.split()), texts, tokens),
            "marked": marked_ids(key.watermark, word_tokens(key.tokenizer), (texts, tokens)).tolist(),
            "wrapped": cut(key.tokenizer, wrapped, texts, tokens),
        }
        print(f"\n{bulk:,} texts of {tokens} tokens; the command's start-up counts")
        for kind, replies in kinds.items():
            repeated = list(islice(cycle(key.tokenizer.decode_batch(replies)), bulk))
            from_text(detector, kind, repeated, folder / "bulk.jsonl", repeats)
            if kind == "clean":
                many_keys(many, repeated[: bulk // 5], repeats)
                print(f"The command's peak memory is {peak_mib(folder / 'bulk.jsonl'):.0f} MiB")
        memory(folder, many)

        print(f"\n{texts:,} texts of {tokens} tokens from ids")
        from_ids(detector, {kind: kinds[kind] for kind in ("clean", "marked")}, repeats)


if __name__ == "__main__":
    typer.run(main)
