"""Drafts accepted, and tokens a second, with keyed drafts and without: python -m benchmarks.drafts

It runs vLLM's own engine on real weights, on a GPU if there is one. On a CPU, only the shares mean anything.
"""

import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.launch.device import CPU_ENVIRONMENT, CPU_MODEL, CPU_SETTINGS, GPU_WORKER, find_device
from dipmark_vllm.measure.capacity.prompts import read_prompts
from dipmark_vllm.plugin.variables import KEYED_DRAFTS_VARIABLE

# vLLM's draft_sample_method, and whether drafts are keyed. Unmarked requests draft alike either way.
METHODS = {"keyed": ("probabilistic", True), "greedy": ("greedy", False), "unkeyed": ("probabilistic", False)}


class Trial(NamedTuple):
    model: str
    draft: str
    draft_tokens: int
    prompts: int
    sampling: dict[str, Any]


def measure(name: str, trial: Trial) -> None:
    method, is_keyed = METHODS[name]
    os.environ[KEYED_DRAFTS_VARIABLE] = str(int(is_keyed))
    settings: dict[str, Any] = {"worker_cls": GPU_WORKER}
    if find_device(os.environ) == "cpu":
        os.environ.update(CPU_ENVIRONMENT)
        settings = {name: CPU_SETTINGS[name] for name in ("worker_cls", "dtype", "enforce_eager")}
        settings |= {"compilation_config": {"custom_ops": ["none"]}, "kv_cache_memory_bytes": 2_000_000_000}
    from vllm import LLM, SamplingParams

    speculation = {"method": "draft_model", "model": trial.draft, "draft_sample_method": method}
    llm = LLM(
        trial.model,
        max_model_len=512,
        max_num_seqs=trial.prompts,
        enable_prefix_caching=False,
        disable_log_stats=False,
        speculative_config={"num_speculative_tokens": trial.draft_tokens, **speculation},
        **settings,
    )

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
        print(f"| {kind} | {share:.1%} ± {margin:.1%} of {drafted:,} | {speed:,.0f} |", flush=True)


def main(
    methods: Annotated[list[str] | None, typer.Argument(help=f"Of {', '.join(METHODS)}.")] = None,
    model: str = CPU_MODEL,
    draft: str = CPU_MODEL,
    draft_tokens: int = 1,
    prompts: int = 36,
    max_tokens: int = 64,
    temperature: float = 0.8,
    top_p: float = 1.0,
) -> None:
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "dipmark.toml")
        create_config(config, model)
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", DIPMARK_CONFIG=str(config))
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        print("| requests | drafts accepted | tokens/s |", flush=True)
        for name in methods or ["keyed", "greedy"]:
            trial = Trial(model, draft, draft_tokens, prompts, sampling)
            process = multiprocessing.get_context("spawn").Process(target=measure, args=(name, trial))
            process.start()
            process.join()
            if process.exitcode:
                raise SystemExit(f"The engine failed with {name} drafts.")


if __name__ == "__main__":
    typer.run(main)
