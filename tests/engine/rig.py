"""vLLM's real sampler and engine in the test's own process, on the GPU where there is one."""

import gc
import json
from contextlib import contextmanager
from types import SimpleNamespace

import torch

from benchmarks.dummy_model import write_model
from dipmark_vllm.keys.config import Key, KeyConfig
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.launch.device import CPU_SETTINGS, GPU_WORKER
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import stamp
from tests.draw.rig import DEVICE, ON_GPU, secret

if not ON_GPU:
    import dipmark_vllm.launch.cpu_worker  # noqa: F401  # the sampler needs its operators

from vllm import LLM, SamplingParams
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.v1.worker.gpu.sample.sampler import Sampler

from dipmark_vllm.plugin.engine.marking import HeldKeys, Marking
from dipmark_vllm.plugin.engine.sampler import MarkingSampler
from dipmark_vllm.plugin.processor import DipmarkProcessor
from dipmark_vllm.plugin.vllm_internals.rig import SamplerRig

TINY = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
KEYS = {
    "main": Key(secret=secret(1).hex(), tokenizer="tiny"),
    "other": Key(secret=secret(2).hex(), tokenizer="tiny", scheme="paper", window=1),
}


def keyring(**settings):
    return Keyring.select(KeyConfig(format=1, active=["main"], keys=KEYS, **settings))


def tiny_model(folder, **changes):
    write_model(folder, TINY)
    config = folder / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), **changes}))
    return folder


def validated(**settings):
    params = SamplingParams(**settings)
    stamp(params, policy.decide(params, keyring()))
    return params


def decide_unstamped(params):
    return policy.decide(params, keyring(), policy.UNVALIDATED)


def sampler_rig(path, params, replies, vocab, use_kernels=False):
    """`path` is "vllm" for no processor, "plain" for the entry point's, or "fast"."""

    def make_sampler(states, **arguments):
        if path == "vllm":
            return Sampler(**arguments)
        marking = Marking(HeldKeys(keyring().config), decide_unstamped, use_kernels=use_kernels)
        processor = DipmarkProcessor(config, states, marking)
        sampler = Sampler(custom_logits_processors=[processor], **arguments)
        return MarkingSampler(sampler, processor) if path == "fast" else sampler

    config = SimpleNamespace(speculative_config=None, reasoning_config=None)
    return SamplerRig(config, params, replies, vocab, torch.device(DEVICE), make_sampler)


@contextmanager
def engine(model, **options):
    if ON_GPU:
        defaults = {"worker_cls": GPU_WORKER, "gpu_memory_utilization": 0.05}
    else:
        defaults = {"worker_cls": CPU_SETTINGS["worker_cls"], "dtype": "float32"}
    defaults |= {
        "load_format": "dummy",
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
    }
    defaults |= {"max_model_len": 256, "max_num_seqs": 8, "kv_cache_memory_bytes": 20_000_000}
    llm = None
    try:
        llm = LLM(str(model), **{**defaults, **options})
        yield llm
    finally:
        if llm:
            llm.llm_engine.engine_core.shutdown()
        gc.collect()
        destroy_model_parallel()
        destroy_distributed_environment()


class DrawRecorder:
    """A worker extension that shows what each rank drew, which the text alone would not."""

    def record_draws(self, go_astray=False):
        processor = self.model_runner.sampler.logits_processors[-1]
        if go_astray:
            processor._seeds.random(self.rank)
        self.draws, draw = [], type(processor.drawer).draw

        def recording(*arguments):
            drawn = draw(processor.drawer, *arguments)
            self.draws.append(drawn.tolist())
            return drawn

        processor.drawer.draw = recording

    def recorded_draws(self):
        return self.draws
