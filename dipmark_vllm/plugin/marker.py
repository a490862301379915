"""The logits processor proper: it truncates, reweights and draws, and leaves vLLM one token to choose."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.logger import init_logger
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from dipmark_vllm.draw.numpy_drawer import NumpyDrawer
from dipmark_vllm.draw.triton_drawer import TritonDrawer
from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.decision import Decision, Outcome, stamped
from dipmark_vllm.plugin.engine_keys import HeldKeys
from dipmark_vllm.plugin.floor import no_choice
from dipmark_vllm.plugin.policy import KEY_ARGUMENT
from dipmark_vllm.scheme import Request, Sampling

logger = init_logger("vllm.dipmark")


class Marker(LogitsProcessor):
    """`entropy` seeds the requests that bring no seed. Ranks that must draw alike pass the same."""

    def __init__(
        self,
        keyring: Keyring,
        keys: HeldKeys,
        states: LogitsProcRequestState,
        entropy: tuple[int, ...] = (0,),
        rows_per_request: int = 1,
        use_kernels: bool = False,  # on a CPU too, in Triton's interpreter
    ) -> None:
        self.keyring = keyring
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
        decision = stamped(sampling_params) or self._default_decision(sampling_params)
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

    def _default_decision(self, params: SamplingParams) -> Decision:
        """For what skips validation: warm-up, prebuilt requests and the Rust front end.

        Nothing can be refused here, as an exception would let a client stop the engine.
        """
        if self.keyring.config.policy == "default-off":
            return Decision(Outcome.OPTED_OUT, "policy")
        if no_choice(params):
            return Decision(Outcome.UNMARKABLE, "greedy")
        try:
            key_id = self.keyring.choose((params.extra_args or {}).get(KEY_ARGUMENT))
        except ConfigError as error:
            key_id = self.keyring.active.get(None) or next(iter(self.keyring.active.values()))
            if KEY_ARGUMENT in (params.extra_args or {}):
                logger.error("DiPmark marks a request that skipped validation with key %s: %s", key_id, error)
        return Decision(Outcome.MARKED, "policy", key_id, self.keyring.keys[key_id].draw_fingerprint)

    def _host_memory(self, shape: tuple[int, int]) -> torch.Tensor:
        # Kept, because the device's view does not own the memory.
        self._pinned = vllm_internals.StagedWriteTensor(
            shape, torch.int32, self.states.device, uva_instead_of_gpu=True
        )
        return self._pinned.gpu
