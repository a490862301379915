"""Engine throughput on an 8B model's shape, marked over unmarked: python -m benchmarks.engine [ENGINE...]

Each engine runs in its own process, with marked and unmarked batches alternating.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.dummy_model import write_8b
from dipmark_vllm import Detector
from dipmark_vllm.launch.device import GPU_WORKER

ENGINES: dict[str, dict[str, Any]] = {
    "serve": {"worker_cls": GPU_WORKER},  # what `dipmark serve` passes
    "entry-point": {},
    "gumbel": {"watermark_config": {"key": 42}},
}
SETTINGS: dict[str, dict[str, Any]] = {
    "none": {},
    "top-k 20, top-p 0.8": {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
}
BATCHES = (1, 32, 256)
TOKENS = 128


def measure(engine: str, folder: Path, options: argparse.Namespace) -> None:
    config = folder / "dipmark.toml"
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ["DIPMARK_CONFIG"] = "" if engine == "gumbel" else str(config)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from vllm import LLM, SamplingParams

    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=32_768,
        max_num_seqs=max(BATCHES),
        gpu_memory_utilization=0.8,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES), **options.compilation_config},
        **ENGINES[engine],
    )
    rng, detector = np.random.default_rng(0), Detector.from_config(config)

    def generate(batch: int, marked: bool, settings: dict[str, Any]) -> tuple[float, int]:
        prompts = [{"prompt_token_ids": ids} for ids in rng.integers(0, 100_000, (batch, 16)).tolist()]
        params = SamplingParams(
            max_tokens=TOKENS, ignore_eos=True, detokenize=False, watermarking=marked, **settings
        )
        started = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        speed = batch * TOKENS / (time.perf_counter() - started)
        results = detector.detect_many([list(output.outputs[0].token_ids) for output in outputs])
        return speed, sum(result.verdict == "watermarked" for result in results)

    generate(max(BATCHES), True, {})
    for name, settings in SETTINGS.items():
        for batch in BATCHES:
            runs: dict[bool, list[tuple[float, int]]] = {False: [], True: []}
            for repeat in range(options.repeats):
                for marked in (False, True) if repeat % 2 else (True, False):
                    runs[marked].append(generate(batch, marked, settings))
            off, on = (np.array(runs[marked]) for marked in (False, True))
            ratios, replies = on[:, 0] / off[:, 0], batch * options.repeats
            print(
                f"| {engine} | {name} | {batch} | {np.median(off[:, 0]):,.0f} | {np.median(ratios):.3f} "
                f"({ratios.min():.3f} to {ratios.max():.3f}) "
                f"| {on[:, 1].sum():.0f} and {off[:, 1].sum():.0f} of {replies} |",
                flush=True,
            )
            if engine != "gumbel" and on[:, 1].sum() <= replies / 2:
                raise SystemExit("Most marked replies were not detected, so these speeds mean nothing.")
    llm.llm_engine.engine_core.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=["serve", "gumbel"], help=f"of {', '.join(ENGINES)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--compilation-config", type=json.loads, default={}, help="vLLM's, as JSON")
    options = parser.parse_args()
    print("| engine | truncation | batch | unmarked tokens/s | on over off | detected, on and off |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_8b(Path(scratch)).parent
        for engine in options.engines:
            process = multiprocessing.get_context("spawn").Process(
                target=measure, args=(engine, folder, options)
            )
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"The engine {engine} failed.")


if __name__ == "__main__":
    main()
