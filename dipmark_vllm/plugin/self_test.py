"""Start-up's proof that this vLLM, on this device, draws the tokens that `scheme/` says it should."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.plugin.marker import Marker
from dipmark_vllm.plugin.served import ServedKeys
from dipmark_vllm.scheme import Request, Sampling

_REQUESTS = 8
_SAMPLING = Sampling(temperature=0.5, top_k=30)  # applied twice, or after us, it would draw other tokens
_PADDED_VOCAB = 64  # vLLM's logits can be a slice of rows padded to a multiple of this


def self_test(
    vllm_config: VllmConfig, served: ServedKeys, states: LogitsProcRequestState, rows_per_request: int
) -> None:
    rng, watermark = np.random.default_rng(0), served.keys[served.active].watermark
    logits = rng.normal(0, 2, (_REQUESTS, states.vocab_size)).astype(np.float32)
    replies = rng.integers(0, states.vocab_size, (_REQUESTS, watermark.window)).tolist()
    expected = [
        Request(watermark, _SAMPLING, seed, 1).next_token(logits[seed], watermark.window, replies[seed])
        for seed in range(_REQUESTS)
    ]
    try:
        from vllm.v1.worker.gpu.sample.sampler import Sampler

        from dipmark_vllm.plugin.sampler_rig import SamplerRig

        def make_sampler(rig_states: LogitsProcRequestState, **arguments: Any) -> Sampler:
            marker = Marker(replace(served, policy="always"), rig_states, rows_per_request=rows_per_request)
            return Sampler(custom_logits_processors=[marker], **arguments)

        params = [SamplingParams(seed=seed, **asdict(_SAMPLING)) for seed in range(_REQUESTS)]
        rig = SamplerRig(vllm_config, params, replies, states.vocab_size, states.device, make_sampler)
        drawn = rig.sample(torch.tensor(logits, device=states.device)).tolist()
    except Exception as error:
        raise DipmarkError(f"DiPmark's self-test could not drive this vLLM's sampler: {error!r}") from error
    # Float32 can round one draw across a boundary; a real fault changes nearly all of them.
    if sum(token != wanted for token, wanted in zip(drawn, expected, strict=True)) > 1:
        raise DipmarkError(
            "DiPmark's self-test failed: this vLLM's sampler drew other tokens than it should."
        )


def warm_up(marker: Marker, states: LogitsProcRequestState, dtypes: set[torch.dtype]) -> None:
    """Compile every variant that a step can need. No slot is marked yet, so nothing is drawn."""
    vocab, device = states.vocab_size, states.device
    wide, narrow = (torch.zeros(1, dtype=dtype, device=device) for dtype in (torch.int64, torch.int32))
    for dtype in {torch.float32, *dtypes}:
        for stride in {vocab, vocab + -vocab % _PADDED_VOCAB}:
            logits = torch.zeros(1, stride, dtype=dtype, device=device)[:, :vocab]
            marker.drawer.draw(logits, wide, wide, narrow, narrow)
