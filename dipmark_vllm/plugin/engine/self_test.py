"""Start-up's proof that this vLLM, on this device, draws the tokens that `scheme/` says it should."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome, stamp
from dipmark_vllm.plugin.engine.marker import Marker
from dipmark_vllm.plugin.engine.sampler_rig import SamplerRig
from dipmark_vllm.scheme import Request, Sampling

_MARKED = 8
_SAMPLING = Sampling(temperature=0.5, top_k=30)  # applied twice, or after us, it would draw other tokens
_PADDED_VOCAB = 64  # vLLM's logits can be a slice of rows padded to a multiple of this


def self_test(
    vllm_config: VllmConfig, marker: Marker, fast_path: Callable[[Any, Marker], Any] | None = None
) -> None:
    """Draw a batch as `marker` will, through vLLM's sampler or through the `fast_path` that wraps it."""
    key_id, key = next(iter(marker.keys.first_config.keys.items()))
    states = marker.states
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (_MARKED + 1, states.vocab_size)).astype(np.float32)
    replies = rng.integers(0, states.vocab_size, (_MARKED + 1, key.window)).tolist()

    params, expected = [], []
    for row in range(_MARKED):
        params.append(SamplingParams(seed=row, **asdict(_SAMPLING)))
        stamp(params[-1], Decision(Outcome.MARKED, "policy", key_id, key.draw_fingerprint))
        expected.append(
            Request(key.watermark, _SAMPLING, row, 1).next_token(logits[row], key.window, replies[row])
        )
    params.append(SamplingParams(temperature=0))  # an unmarked neighbour, so that the batch is mixed
    stamp(params[-1], Decision(Outcome.UNMARKABLE, "greedy"))

    def make_sampler(rig_states: LogitsProcRequestState, **arguments: Any) -> Any:
        twin = Marker(
            marker.decide_unstamped, marker.keys, rig_states, rows_per_request=marker.rows_per_request
        )
        sampler = vllm_internals.Sampler(custom_logits_processors=[twin], **arguments)
        return sampler if fast_path is None else fast_path(sampler, twin)

    try:
        rig = SamplerRig(vllm_config, params, replies, states.vocab_size, states.device, make_sampler)
        *marked, unmarked = rig.sample(torch.tensor(logits, device=states.device)).tolist()
    except Exception as error:
        raise DipmarkError(f"DiPmark's self-test could not drive this vLLM's sampler: {error!r}") from error
    # Float32 can round one draw across a boundary; a real fault changes nearly all of them.
    wrong = sum(token != wanted for token, wanted in zip(marked, expected, strict=True))
    if wrong > 1 or unmarked != logits[-1].argmax():
        raise DipmarkError(
            "DiPmark's self-test failed: this vLLM's sampler drew other tokens than it should."
        )


def warm_up(marker: Marker, dtypes: set[torch.dtype]) -> None:
    """Compile every variant that a step can need. No slot is marked yet, so nothing is drawn."""
    vocab, device = marker.states.vocab_size, marker.states.device
    wide = torch.zeros(1, dtype=torch.int64, device=device)
    narrow = torch.zeros(1, dtype=torch.int32, device=device)
    for dtype in {torch.float32, *dtypes}:
        for stride in {vocab, vocab + -vocab % _PADDED_VOCAB}:
            logits = torch.zeros(1, stride, dtype=dtype, device=device)[:, :vocab]
            marker.drawer.draw(logits, wide, wide, narrow, narrow)
