"""The logits processor: it truncates, reweights and draws, and leaves vLLM one token to choose."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from dipmark_vllm.keys.config import CONFIG_VARIABLE
from dipmark_vllm.plugin.deciding.decision import Decision, stamped
from dipmark_vllm.plugin.deciding.validation import validate
from dipmark_vllm.plugin.engine import startup
from dipmark_vllm.plugin.engine.marking import Marking, lacking_key
from dipmark_vllm.plugin.variables import is_configured
from dipmark_vllm.scheme import Request, Sampling

if TYPE_CHECKING:
    from dipmark_vllm.draw.numpy_drawer import NumpyDrawer
    from dipmark_vllm.draw.triton_drawer import TritonDrawer


class DipmarkProcessor(LogitsProcessor):
    """List this class last in --logits-processors where there are others; otherwise there is no need to.

    vLLM gives it no `marking`, so it finds its own, and proves that it works. Where there is none to find, as
    without a key config, it does nothing.
    """

    is_entry_point = False  # entry points run first, so that one gives way where we are listed last
    marking: Marking
    drawer: "NumpyDrawer | TritonDrawer"

    def __init__(
        self, vllm_config: VllmConfig, req_states: LogitsProcRequestState, marking: Marking | None = None
    ) -> None:
        self.states = req_states
        self.is_marked = np.zeros(req_states.max_num_reqs, bool)  # on the host, so skipping needs no sync
        found = marking or startup.marking_for(vllm_config, self.is_entry_point)
        self.is_active = found is not None
        if found is None:
            return
        self.marking = found
        self.drawer = found.new_drawer(req_states)
        self._seeds = np.random.default_rng([number % 2**64 for number in found.entropy])
        if marking is None:
            startup.prove_and_warm_up(vllm_config, self)

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        validate(sampling_params)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        if not self.is_active:
            _require_no_key(sampling_params)
            return False
        decision = self.decision_for(sampling_params)
        request = None if decision.key_id is None else self._request(req_idx, sampling_params, decision)
        self.drawer.admit(req_idx, request)
        self.is_marked[req_idx] = request is not None
        return request is not None

    def apply_staged_writes(self) -> None:
        if self.is_active:
            self.drawer.flush()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        if self.is_marked[ctx.idx_mapping_np].any():
            drawn = self.drawer.draw(
                logits, ctx.expanded_idx_mapping, ctx.pos, ctx.input_ids, ctx.expanded_local_pos
            )
            self.drawer.force(logits, drawn)
        return logits

    def decision_for(self, params: SamplingParams) -> Decision:
        return stamped(params) or self.marking.decide_unstamped(params)

    def _request(self, slot: int, params: SamplingParams, decision: Decision) -> Request:
        asked = Sampling(params.temperature, params.min_p, params.top_k, params.top_p)
        raised: dict[str, Any] = decision.raised
        seed = int(self._seeds.integers(2**63)) if params.seed is None else params.seed
        prompt_length = int(self.states.prompt_len.np[slot])
        watermark = self.marking.keys.watermark_for(decision)
        return Request(watermark, replace(asked, **raised), seed, prompt_length)


def _require_no_key(params: SamplingParams) -> None:
    """A front end that marks may have been given an engine that cannot."""
    decision = stamped(params)
    if decision is not None and decision.key_id is not None and not is_configured():
        raise lacking_key(decision, f"this engine was started without {CONFIG_VARIABLE}")
