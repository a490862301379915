"""vLLM's speculator, which drafts tokens with a model."""

import inspect
from collections.abc import Callable
from copy import copy
from typing import Any, Self

import torch
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from dipmark_vllm.plugin.vllm_internals import require_members, require_parameters

# Takes the drafter's logits, the slots, the earlier drafts, the step and vLLM's drafts. Returns the drafts.
Choose = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_SAMPLE_DRAFT = "hidden_states sample_src_positions idx_mapping temperature seeds draft_step draft_logits"


class Speculator:
    def __init__(self, speculator: Any) -> None:
        self._speculator = speculator

    def obstacle(self) -> str | None:
        """Why its drafts cannot be chosen for it."""
        speculator = self._speculator
        if not isinstance(speculator, AutoRegressiveSpeculator | MultiModuleMTPSpeculator):
            return "this method does not draft one token after another with a model"
        require_members(
            speculator, "use_local_argmax_reduction", "draft_tokens", "compute_draft_logits", "sample_draft"
        )
        require_parameters(speculator.sample_draft, _SAMPLE_DRAFT, may_have_more=True)
        if speculator.use_local_argmax_reduction:
            return "use_local_argmax_reduction never gathers the draft's logits"
        return None

    def let_choose(self, choose: Choose) -> None:
        """Have `choose` pick each step's drafts. A slot of -1 pads the batch."""
        speculator = self._speculator
        compute_logits, sample_draft = speculator.compute_draft_logits, speculator.sample_draft
        signature = inspect.signature(sample_draft)
        computed: list[torch.Tensor] = []  # `sample_draft` keeps its logits to itself

        def computing(*arguments: Any, **options: Any) -> torch.Tensor:
            computed[:] = [compute_logits(*arguments, **options)]
            return computed[0]

        def sampling(*arguments: Any, **options: Any) -> torch.Tensor:
            given = signature.bind(*arguments, **options).arguments
            drafts = sample_draft(*arguments, **options)
            slots = given["idx_mapping"]
            earlier_drafts = speculator.draft_tokens[: len(slots)]
            return choose(computed.pop(), slots, earlier_drafts, given["draft_step"], drafts)

        speculator.compute_draft_logits, speculator.sample_draft = computing, sampling

    def without_model(self, earlier_drafts: torch.Tensor) -> Self:
        """A copy for the self-test. It takes hidden states for logits, and has drafted these so far."""
        twin = copy(self._speculator)
        twin.compute_draft_logits = lambda hidden_states, *_, **__: hidden_states
        twin.draft_tokens = earlier_drafts
        twin.acceptance_estimator = None
        return type(self)(twin)

    def draft_greedily(self, logits: torch.Tensor, slots: torch.Tensor, step: int) -> torch.Tensor:
        at_step = torch.tensor(step, device=logits.device)
        return self._speculator.sample_draft(logits, None, slots, None, None, at_step, None)
