"""The share of draft tokens accepted, marked against unmarked: python -m benchmarks.draft_acceptance

The small chat model drafts for itself, one token at a time, which is the best that any draft can do.
It runs on the CPU, for about ten minutes.
"""

import os
import tempfile
from pathlib import Path

from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.launch.plan import CPU_ENVIRONMENT, CPU_MODEL, CPU_SETTINGS

METHODS = {
    "n-gram": {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3},
    "itself, greedy": {"method": "draft_model", "model": CPU_MODEL},
    "itself, probabilistic": {
        "method": "draft_model",
        "model": CPU_MODEL,
        "draft_sample_method": "probabilistic",
    },
}
TOPICS = ("tides", "bread", "vaccines", "glaciers", "chess", "bridges", "bees", "inflation")
TOKENS = 64


def measure(name: str) -> str:
    from vllm import LLM, SamplingParams
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

    llm = LLM(
        CPU_MODEL,
        worker_cls=CPU_SETTINGS["worker-cls"],
        dtype="float32",
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
        max_model_len=256,
        max_num_seqs=len(TOPICS),
        kv_cache_memory_bytes=500_000_000,
        disable_log_stats=False,
        speculative_config={"num_speculative_tokens": 1, **METHODS[name]},
    )

    def totals() -> list[int]:
        values = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        return [values[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft")]

    chats, cells = [[{"role": "user", "content": f"Explain {topic} to a child."}] for topic in TOPICS], []
    for marked in (False, True):
        before = totals()
        params = SamplingParams(temperature=0.7, max_tokens=TOKENS, watermarking=marked)
        llm.chat(chats, params, use_tqdm=False)
        accepted, drafted = (now - then for now, then in zip(totals(), before, strict=True))
        share = accepted / drafted
        cells.append(f"{share:.0%} ± {2 * (share * (1 - share) / drafted) ** 0.5:.0%} of {drafted}")
    llm.llm_engine.engine_core.shutdown()
    destroy_model_parallel()
    destroy_distributed_environment()
    return f"| {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch, "dipmark.toml")
        create_config(config, CPU_MODEL)
        os.environ.update(CPU_ENVIRONMENT, VLLM_NO_USAGE_STATS="1", DIPMARK_CONFIG=str(config))
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        print("| Draft | Unmarked | Marked |")
        for name in METHODS:
            print(measure(name), flush=True)
