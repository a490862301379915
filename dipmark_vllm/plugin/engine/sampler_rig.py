"""vLLM's real sampler without a model around it, for the self-test, the tests and the benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

from dipmark_vllm.plugin.vllm_internals import RequestState, Sampler


class SamplerRig:
    """Request i has `params[i]` and has generated `replies[i]` after a prompt of one token."""

    def __init__(
        self,
        vllm_config: Any,
        params: Sequence[SamplingParams],
        replies: Sequence[Sequence[int]],
        vocab_size: int,
        device: torch.device,
        make_sampler: Callable[..., Sampler],
    ) -> None:
        count = len(params)
        lengths = np.array([1 + len(reply) for reply in replies])
        self.states = RequestState(count, int(lengths.max()) + 256, count, 0, vocab_size, device)
        self.sampler = make_sampler(
            LogitsProcRequestState.from_request_state(self.states),
            vllm_config=vllm_config,
            max_num_reqs=count,
            vocab_size=vocab_size,
            device=device,
            req_states=self.states,
        )
        for index, (each, reply) in enumerate(zip(params, replies, strict=True)):
            self.states.add_request(str(index), 1, [0, *reply], len(reply), each.max_tokens or 1)
            self.sampler.add_request(self.states.req_id_to_index[str(index)], each)
        self.states.apply_staged_writes()
        self.sampler.apply_staged_writes()

        slots_on_host = np.array([self.states.req_id_to_index[str(index)] for index in range(count)])
        slots = torch.tensor(slots_on_host, device=device)
        zeros = torch.zeros(count, dtype=torch.int32, device=device)
        self.positions = torch.tensor(lengths - 1, device=device)
        self.layout = (slots, slots, slots_on_host, self.positions, zeros, zeros, lengths)

    def sample(self, logits: torch.Tensor) -> torch.Tensor:
        return self.sampler.sample(logits, *self.layout)[0]
