"""Drafts accepted, and tokens a second, with keyed drafts and without: python -m benchmarks.drafts

It runs vLLM's own engine, on a GPU if there is one. On a CPU, only the shares mean anything. With random
weights both models find every token about as likely, so keyed drafts show the most that they could gain.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TextIO

import typer

from benchmarks.device import has_gpu
from benchmarks.dummy_model import SHAPE_8B, SHAPE_600M, SHAPE_FOR_A_CPU, write_model
from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.launch.device import CPU_ENVIRONMENT, CPU_MODEL, CPU_SETTINGS, GPU_WORKER
from dipmark_vllm.measure.capacity.prompts import read_prompts
from dipmark_vllm.plugin.variables import KEYED_DRAFTS_VARIABLE

# vLLM's draft_sample_method, and whether drafts are keyed. Unmarked requests draft alike either way.
METHODS = {"keyed": ("probabilistic", True), "greedy": ("greedy", False), "unkeyed": ("probabilistic", False)}
KEYED_DRAFTS_ARE_ON = "keyed drafts are on"  # what the engine logs


class Trial(NamedTuple):
    model: str
    draft: str
    draft_tokens: int
    prompts: int
    sampling: dict[str, Any]
    engine: dict[str, Any]


def engine_settings(on_gpu: bool, compilation: dict[str, Any]) -> dict[str, Any]:
    if on_gpu:
        return {"worker_cls": GPU_WORKER, "compilation_config": compilation}
    settings = {name: CPU_SETTINGS[name] for name in ("worker_cls", "dtype", "enforce_eager")}
    return settings | {"compilation_config": {"custom_ops": ["none"]}, "kv_cache_memory_bytes": 2_000_000_000}


def send_output_to(log: Path) -> TextIO:
    """That of this process, and of the engine's. Returns the standard output as it was."""
    table = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    return table


def measure(name: str, trial: Trial, log: Path) -> None:
    method, is_keyed = METHODS[name]
    os.environ[KEYED_DRAFTS_VARIABLE] = str(int(is_keyed))
    table = send_output_to(log)
    from vllm import LLM, SamplingParams

    speculation = {"method": "draft_model", "model": trial.draft, "draft_sample_method": method}
    llm = LLM(
        trial.model,
        max_model_len=512,
        max_num_seqs=trial.prompts,
        enable_prefix_caching=False,
        disable_log_stats=False,
        speculative_config={"num_speculative_tokens": trial.draft_tokens, **speculation},
        **trial.engine,
    )
    if is_keyed and KEYED_DRAFTS_ARE_ON not in log.read_text():
        raise SystemExit("Keyed drafts are off, so there is nothing to measure.")

    def totals() -> list[int]:
        values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        return [values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft")]

    chats = [[{"role": "user", "content": prompt.text}] for prompt in read_prompts()]
    chats = [chats[number % len(chats)] for number in range(trial.prompts)]
    for marked in (False, True):
        llm.chat(
            chats[:1],
            SamplingParams(**trial.sampling | {"max_tokens": 8}, watermarking=marked),
            use_tqdm=False,
        )
        before, started = totals(), time.perf_counter()
        outputs = llm.chat(chats, SamplingParams(watermarking=marked, **trial.sampling), use_tqdm=False)
        speed = sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - started)
        accepted, drafted = (now - then for now, then in zip(totals(), before, strict=True))
        share = accepted / drafted
        margin = 2 * (share * (1 - share) / drafted) ** 0.5
        kind = f"marked, {name}" if marked else f"unmarked, {method}"
        print(
            f"| {kind} | {share:.1%} ± {margin:.1%} of {drafted:,} | {speed:,.0f} |", file=table, flush=True
        )


def main(
    methods: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(METHODS)}.")] = None,
    model: str = CPU_MODEL,
    draft: str = CPU_MODEL,
    draft_tokens: int = 1,
    prompts: int = 36,
    max_tokens: int = 64,
    temperature: float = 0.8,
    top_p: float = 1.0,
    random_weights: Annotated[bool, typer.Option(help="In place of both models, with no hub.")] = False,
    compilation_config: Annotated[str, typer.Option(help="vLLM's, as JSON, for a GPU.")] = "{}",
) -> None:
    on_gpu = has_gpu()
    if not on_gpu:
        os.environ.update(CPU_ENVIRONMENT)
    engine = engine_settings(on_gpu, json.loads(compilation_config))
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    with tempfile.TemporaryDirectory() as scratch:
        if random_weights:
            model = str(write_model(Path(scratch, "target"), SHAPE_8B if on_gpu else SHAPE_FOR_A_CPU))
            draft = str(write_model(Path(scratch, "draft"), SHAPE_600M if on_gpu else SHAPE_FOR_A_CPU))
            engine["load_format"] = "dummy"
            sampling["ignore_eos"] = True
        config, log = Path(scratch, "dipmark.toml"), Path(scratch, "engine.log")
        create_config(config, model)
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", DIPMARK_CONFIG=str(config))
        os.environ["VLLM_LOGGING_LEVEL"] = "INFO"
        trial = Trial(model, draft, draft_tokens, prompts, sampling, engine)
        print("| requests | drafts accepted | tokens/s |", flush=True)
        for name in methods or ["keyed", "greedy"]:
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, trial, log))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"{log.read_text()[-6000:]}\nThe engine failed with {name} drafts.")


if __name__ == "__main__":
    typer.run(main)
