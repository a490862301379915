"""The logits processor proper: it truncates, reweights and draws, and leaves vLLM one token to choose."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from dipmark_vllm.draw.numpy_drawer import NumpyDrawer
from dipmark_vllm.draw.triton_drawer import TritonDrawer
from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.deciding.decision import Decision, stamped
from dipmark_vllm.plugin.engine_keys import HeldKeys
from dipmark_vllm.scheme import Request, Sampling


class Marker(LogitsProcessor):
    """`decide_unstamped` is for requests that skipped validation. `entropy` seeds those that bring no seed.

    Ranks that must draw alike pass the same of both.
    """

    def __init__(
        self,
        decide_unstamped: Callable[[SamplingParams], Decision],
        keys: HeldKeys,
        states: LogitsProcRequestState,
        entropy: tuple[int, ...] = (0,),
        rows_per_request: int = 1,
        use_kernels: bool = False,  # on a CPU too, in Triton's interpreter
    ) -> None:
        self.decide_unstamped = decide_unstamped
        self.keys = keys
        self.states = states
        self.rows_per_request = rows_per_request
        self._seeds = np.random.default_rng([number % 2**64 for number in entropy])
        self.is_marked = np.zeros(states.max_num_reqs, bool)  # on the host, so skipping work needs no sync
        token_ids = states.all_token_ids.gpu
        self.drawer: NumpyDrawer | TritonDrawer
        if states.device.type == "cpu" and not use_kernels:
            self.drawer = NumpyDrawer(token_ids, states.vocab_size)
        else:
            self.drawer = TritonDrawer(token_ids, states.vocab_size, rows_per_request, self._host_memory)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        decision = stamped(sampling_params) or self.decide_unstamped(sampling_params)
        request = None if decision.key_id is None else self._request(req_idx, sampling_params, decision)
        self.drawer.admit(req_idx, request)
        self.is_marked[req_idx] = request is not None
        return request is not None

    def apply_staged_writes(self) -> None:
        self.drawer.flush()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if self.is_marked[ctx.idx_mapping_np].any():
            drawn = self.drawer.draw(
                logits, ctx.expanded_idx_mapping, ctx.pos, ctx.input_ids, ctx.expanded_local_pos
            )
            self.drawer.force(logits, drawn)
        return logits

    def _request(self, slot: int, params: SamplingParams, decision: Decision) -> Request:
        asked = Sampling(params.temperature, params.min_p, params.top_k, params.top_p)
        raised: dict[str, Any] = decision.raised
        seed = int(self._seeds.integers(2**63)) if params.seed is None else params.seed
        prompt_length = int(self.states.prompt_len.np[slot])
        return Request(self.keys.watermark_for(decision), replace(asked, **raised), seed, prompt_length)

    def _host_memory(self, shape: tuple[int, int]) -> torch.Tensor:
        # Kept, because the device's view does not own the memory.
        self._pinned = vllm_internals.StagedWriteTensor(
            shape, torch.int32, self.states.device, uva_instead_of_gpu=True
        )
        return self._pinned.gpu
