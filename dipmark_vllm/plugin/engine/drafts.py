"""Keyed drafts: a drafter applies the request's reweight to its own distribution.

A marked token is almost fixed by the key, so such a draft is right more often than a guess at a random draw
can be. Only the drafts change. The served tokens are drawn as they would be without any.
"""

from typing import Any

import torch

from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.engine.marker import Marker


def obstacle_to_keying(speculator: Any, speculative_config: Any) -> str | None:
    one_by_one = vllm_internals.AutoRegressiveSpeculator, vllm_internals.MultiModuleMTPSpeculator
    if not isinstance(speculator, one_by_one):
        return "this method does not draft one token after another with a model"
    if speculator.use_local_argmax_reduction:
        return "use_local_argmax_reduction never gathers the draft's logits"
    # Verification would divide by draft probabilities that are not those of the keyed draft.
    if speculative_config.draft_temperature_scale not in (None, 1.0):
        return "draft_temperature_scale is set"
    return None


class KeyedDrafts:
    """It runs inside vLLM's CUDA graphs, so it never looks at the host's state or waits for the device."""

    def __init__(self, speculator: Any, marker: Marker) -> None:
        self._speculator = speculator
        self._marker = marker
        vllm_internals.wrap_drafting(speculator, self.choose)

    def choose(
        self, logits: torch.Tensor, slots: torch.Tensor, step: torch.Tensor, drafts: torch.Tensor
    ) -> torch.Tensor:
        """`drafts` are vLLM's own, which unmarked requests keep. A slot of -1 pads the batch."""
        states = self._marker.states
        lengths = states.total_len.gpu[slots.clamp(min=0)]
        earlier_drafts = self._speculator.draft_tokens[: len(slots)]
        keyed = self._marker.drawer.draft(logits, slots, lengths, earlier_drafts, step)
        return torch.where(keyed < 0, drafts, keyed.to(drafts.dtype))
