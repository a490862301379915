"""Keyed drafts: a drafter applies the request's reweight to its own distribution.

A marked token is almost fixed by the key, so such a draft is right more often than a guess at a random draw
can be. Only the drafts change. The served tokens are drawn as they would be without any.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from dipmark_vllm.plugin.processor import DipmarkProcessor
    from dipmark_vllm.plugin.vllm_internals.drafting import Speculator


def key_drafts(speculator: "Speculator", processor: "DipmarkProcessor") -> None:
    speculator.let_choose(partial(_keyed_drafts, processor))


def _keyed_drafts(
    processor: "DipmarkProcessor",
    logits: torch.Tensor,
    slots: torch.Tensor,
    earlier_drafts: torch.Tensor,
    step: torch.Tensor,
    vllms_drafts: torch.Tensor,  # which unmarked requests keep
) -> torch.Tensor:
    """This runs inside vLLM's CUDA graphs, so it never looks at the host's state or waits for the device."""
    lengths = processor.states.total_len.gpu[slots.clamp(min=0)]
    keyed = processor.drawer.draft(logits, slots, lengths, earlier_drafts, step)
    return torch.where(keyed < 0, vllms_drafts, keyed.to(vllms_drafts.dtype))
