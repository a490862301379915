"""vLLM's real sampler without a model around it, for the self-test, the tests and the benchmarks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from dipmark_vllm.plugin.vllm_internals.sampler import Layout

_ROOM = 256  # tokens that a request may still generate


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
        self._speculation = vllm_config.speculative_config
        self.states = RequestState(count, int(lengths.max()) + _ROOM, count, 0, vocab_size, device)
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
        self.layout = Layout(slots, slots, slots_on_host, self.positions, zeros, zeros, lengths)

    def next_tokens(self, logits: torch.Tensor) -> torch.Tensor:
        return self.sampler.sample(logits, *self.layout)[0]

    def verified_tokens(self, logits: torch.Tensor, drafts: Sequence[int]) -> list[list[int]]:
        """What each request is served, given one draft. `logits` has two rows for each, around the draft."""
        from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

        device, layout = logits.device, self.layout
        depths = torch.tensor([0, 1] * len(drafts), dtype=torch.int32, device=device)
        inputs = [token for draft in drafts for token in (0, draft)]
        _, served, counts = RejectionSampler(self.sampler, self._speculation, device)._verify(
            logits=logits,
            draft_logits=self._uniform_draft_logits(len(drafts), logits),
            draft_sampled=torch.tensor(inputs, dtype=torch.int32, device=device),
            pos=self.positions.repeat_interleave(2) + depths,
            cu_num_logits=torch.arange(0, len(logits) + 1, 2, dtype=torch.int32, device=device),
            idx_mapping=layout.slots,
            idx_mapping_np=layout.slots_on_host,
            expanded_idx_mapping=layout.slots.repeat_interleave(2),
            expanded_local_pos=depths,
            seq_lens_upper_bound_np=layout.lengths + 1,
        )
        return [tokens[:count] for tokens, count in zip(served.tolist(), counts.tolist(), strict=True)]

    def _uniform_draft_logits(self, requests: int, logits: torch.Tensor) -> Any:
        from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

        if self._speculation.draft_sample_method != "probabilistic":
            return None
        shape = requests, self._speculation.num_speculative_tokens, logits.shape[1]
        return DraftLogitsCache(*shape, dtype=logits.dtype, fill=0.0, device=logits.device)


def plain_sampler(processor: Any, **arguments: Any) -> Sampler:
    """vLLM's own, given the `arguments` that `make_sampler` is."""
    return Sampler(custom_logits_processors=[processor], **arguments)
