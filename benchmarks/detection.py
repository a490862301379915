"""Detection speed through the library, the command and HTTP, beside vLLM's and Transformers' detectors.

python -m benchmarks.detection --prose articles.jsonl

The file has a `text` on each line. Without one, the prose is Debian's fortunes. The contenders take turns
over `--repeats` rounds. Bulk work gets new texts in each round, and is timed by the CPU and by the clock.
"""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from string import ascii_lowercase
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import typer
from tokenizers import Tokenizer

from benchmarks.processes import Service, verifier
from benchmarks.texts import corpus, marked_ids, word_tokens
from benchmarks.timing import detect_command, peak_mib, race
from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.texts import MAX_LENGTH
from dipmark_vllm.keys.edits import add_keys, create_config

MANY_KEYS = 36
_LOOPED = 1000  # texts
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


def memory(folder: Path, many: Path, marked: str) -> None:
    file = folder / "long.txt"
    for kind, text, length in (
        ("English", corpus("English"), 2_000_000),
        ("English", corpus("English"), MAX_LENGTH),
        ("Chinese", corpus("Chinese"), MAX_LENGTH),
        ("marked text", marked, MAX_LENGTH),
    ):
        file.write_text((text * (1 + length // len(text)))[:length], "utf-8")
        peaks = (
            f"{peak_mib(file):,.0f} MiB with one key, {peak_mib(file, '--config', many):,.0f} with "
            f"{MANY_KEYS}"
        )
        print(f"{length:,} characters of {kind}: {peaks}", flush=True)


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


def fresh_copies(prose: list[str], count: int, rng: random.Random) -> list[str]:
    """Each copy respells the words that `prose` has only once, so a tokenizer's cache has not seen them."""
    split = [re.split(r"\b([a-z]{4,})\b", text) for text in prose]
    occurrences = Counter(word for parts in split for word in parts[1::2])
    rare = [[at for at in range(1, len(parts), 2) if occurrences[parts[at]] == 1] for parts in split]
    copies = []
    for parts, places in islice(cycle(zip(split, rare, strict=True)), count):
        copy = parts.copy()
        for at in places:
            cut_at = rng.randrange(len(parts[at]))
            copy[at] = parts[at][:cut_at] + rng.choice(ascii_lowercase) + parts[at][cut_at + 1 :]
        copies.append("".join(copy))
    return copies


def with_curly_quotes(text: str) -> str:
    return "“" + re.sub(r'\B"\b', "“", text).replace('"', "”").replace("'", "’") + "”"


def hard_wrapped(text: str) -> str:
    return re.sub(r"(.{1,72})(?: |$)\n?", "\\1\n", text, flags=re.MULTILINE)


def spent(run: Callable[[], object], service: psutil.Process) -> np.ndarray:
    """Seconds of CPU time, with those of finished commands and of the verifier, and seconds by the clock."""

    def now() -> np.ndarray:
        return np.array([sum(os.times()[:4]) + sum(service.cpu_times()[:2]), time.perf_counter()])

    start = now()
    run()
    return now() - start


def bulk_round(detector: Detector, service: Service, texts: list[str], file: Path) -> dict[str, np.ndarray]:
    """Each contender's speed over the tokenizer's."""
    tokenizer = detector.keys[0].tokenizer
    texts, looped = texts[:-_LOOPED], texts[-_LOOPED:]
    file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    thousands = [texts[first : first + 1000] for first in range(0, len(texts), 1000)]
    timed = partial(spent, service=psutil.Process(service.process.pid))
    post = partial(service.http.post, "/v1/watermark/detect")
    encode = partial(tokenizer.encode_batch_fast, add_special_tokens=False)

    batches = timed(lambda: deque(map(encode, thousands), 0))
    loop = timed(lambda: deque(map(tokenizer.encode, looped), 0))
    return {
        "detect_many": batches / timed(lambda: deque(detector.detect_many(texts), 0)),
        "the command": batches / timed(lambda: detect_command(file)),
        "HTTP": batches
        / timed(lambda: [post(json={"texts": part}).raise_for_status() for part in thousands]),
        "a loop over detect": loop / timed(lambda: deque(map(detector.detect, looped), 0)),
        "the tokenizer's texts a second": len(texts) / batches,
    }


def from_text(detector: Detector, kind: str, rounds: Iterable[list[str]], file: Path) -> None:
    with verifier(os.environ["DIPMARK_CONFIG"]) as service:
        speeds = [bulk_round(detector, service, texts, file) for texts in rounds]
    print(kind)
    for name in speeds[0]:
        by_cpu, by_clock = np.median([each[name] for each in speeds], axis=0)
        print(f"  {name}: {by_cpu:.2f} in CPU time, {by_clock:.2f} by the clock", flush=True)


def main(
    prose: Path | None = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    texts: int = 1000,
    tokens: int = 260,
    bulk: int = 20_000,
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
        vocabulary, rng = word_tokens(key.tokenizer), random.Random(0)
        clean = cut(key.tokenizer, " ".join(corpus("English").split()), texts, tokens)
        if prose:
            articles = [json.loads(line)["text"] for line in prose.read_bytes().splitlines()]
        else:
            articles = key.tokenizer.decode_batch(clean)

        def marked(count: int) -> list[list[int]]:
            return marked_ids(key.watermark, vocabulary, (count, tokens), seed=rng.randrange(2**32)).tolist()

        kinds = {
            "Prose as it is": partial(fresh_copies, articles, rng=rng),
            "Hard-wrapped": partial(fresh_copies, [*map(hard_wrapped, articles)], rng=rng),
            "Curly quotes in every text": partial(fresh_copies, [*map(with_curly_quotes, articles)], rng=rng),
            "Marked text": lambda count: key.tokenizer.decode_batch(marked(count)),
        }
        print(f"\n{bulk:,} texts: speed over encode_batch_fast, or a loop over encode. Start-up counts.")
        for kind, make in kinds.items():
            from_text(detector, kind, (make(bulk + _LOOPED) for _ in range(repeats)), folder / "bulk.jsonl")
            print(f"  the command's peak memory: {peak_mib(folder / 'bulk.jsonl'):.0f} MiB")
        many_keys(many, fresh_copies(articles, bulk // 5, rng), repeats)

        print(f"\n{texts:,} texts of {tokens} tokens from ids")
        from_ids(detector, {"clean": clean, "marked": marked(texts)}, repeats)
        memory(folder, many, "\n".join(key.tokenizer.decode_batch(marked(MAX_LENGTH // 1000))))


if __name__ == "__main__":
    typer.run(main)
