"""The processor as vLLM constructs it: a `Marker` where there is a key config, and inert otherwise."""

import inspect

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsContext, LogitsProcessor, LogitsProcRequestState

from dipmark_vllm.plugin import policy
from dipmark_vllm.plugin.served import served_keys
from dipmark_vllm.plugin.startup import is_listed_last, start_marker


class DipmarkProcessor(LogitsProcessor):
    """List this class last in --logits-processors where there are others; otherwise there is no need to."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self.marker = start_marker(vllm_config, req_states)

    @classmethod
    def validate_params(cls, sampling_params: SamplingParams) -> None:
        engine = _calling_engine()
        if served := served_keys(engine):
            policy.stamp(sampling_params, policy.decide(sampling_params, served))
        else:
            may_have_other = engine is None or engine.watermark_config is not None
            policy.refuse_without_config(sampling_params, may_have_other)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        return self.marker is not None and self.marker.add_request(req_idx, sampling_params)

    def apply_staged_writes(self) -> None:
        if self.marker is not None:
            self.marker.apply_staged_writes()

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        return logits if self.marker is None else self.marker.apply(logits, ctx)


class EntryPointProcessor(DipmarkProcessor):
    """Entry points run first, so this one stands aside where the operator has listed us last."""

    def __init__(self, vllm_config: VllmConfig, req_states: LogitsProcRequestState) -> None:
        self.marker = None if is_listed_last(vllm_config) else start_marker(vllm_config, req_states)


def _calling_engine() -> VllmConfig | None:
    """vLLM gives `validate_params` no config, yet which keys a request may name depends on the model."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(config := getattr(frame.f_locals.get("self"), "vllm_config", None), VllmConfig):
            return config
    return None
