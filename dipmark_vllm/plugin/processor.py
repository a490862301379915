"""The processor as vLLM constructs it: a `Marker` where there is a key config, and inert otherwise."""

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from dipmark_vllm.keys.config import CONFIG_VARIABLE
from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import STAMP, Refusal, stamp, stamped
from dipmark_vllm.plugin.deciding.limits import check_sampler_limits
from dipmark_vllm.plugin.engine.startup import is_listed_last, start_marker
from dipmark_vllm.plugin.engine_keys import first_keyring, is_configured, lacking


class DipmarkProcessor(LogitsProcessor):
    """List this class last in --logits-processors where there are others; otherwise there is no need to."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self._has_config = is_configured()
        self.marker = None if self._stands_aside(vllm_config) else start_marker(vllm_config, req_states)

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        earlier = stamped(sampling_params)
        if earlier is not None and earlier.is_final:
            return
        check_sampler_limits(sampling_params)
        engine = vllm_internals.calling_engine_config()
        if not is_configured():
            may_have_other = engine is None or engine.watermark_config is not None
            policy.refuse_without_config(sampling_params, may_have_other)
            if STAMP in (sampling_params.extra_args or {}):
                stamp(sampling_params, None)
            return
        keyring = first_keyring(engine)
        if keyring.config.tenants:
            raise Refusal(
                "unknown_tenant",
                "The key config has tenants, and nothing here tells who is asking. Serve it over HTTP with "
                "`dipmark serve`, or with VLLM_PLUGINS=dipmark.",
            )
        stamp(sampling_params, policy.decide(sampling_params, keyring))

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        if self.marker is not None:
            return self.marker.add_request(req_idx, sampling_params)
        decision = None if self._has_config else stamped(sampling_params)
        if decision is not None and decision.key_id is not None:
            raise lacking(decision, f"this engine was started without {CONFIG_VARIABLE}")
        return False

    def apply_staged_writes(self) -> None:
        if self.marker is not None:
            self.marker.apply_staged_writes()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        return logits if self.marker is None else self.marker.apply(logits, ctx)

    def _stands_aside(self, vllm_config: VllmConfig) -> bool:
        return False


class EntryPointProcessor(DipmarkProcessor):
    def _stands_aside(self, vllm_config: VllmConfig) -> bool:
        """Entry points run first, so this one gives way where the operator has listed us last."""
        return is_listed_last(vllm_config)
