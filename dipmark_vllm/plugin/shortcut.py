"""The faster path: hand vLLM the drawn token, where the plain path makes it find one in a one-hot row.

That skips vLLM's float32 copy, second truncation and Gumbel noise. The draw is the same `Marker`'s.
"""

from copy import copy
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.utils import torch_utils
from vllm.v1.worker.gpu.sample.sampler import Sampler

from dipmark_vllm.plugin import policy
from dipmark_vllm.plugin.marker import Marker

# In a mixed batch vLLM samples either a copy of the other rows, or all rows. On an H100 the copy costs what
# sampling this many rows does, plus a quarter of a row for each one copied.
_ROWS_WORTH_A_COPY = 32


class Shortcut:
    """Takes over `add_request` and `sample` of a sampler whose last logits processor is `marker`."""

    def __init__(self, sampler: Sampler, marker: Marker) -> None:
        self._sampler, self._marker = sampler, marker
        self._is_direct = np.zeros_like(marker.is_marked)  # marked, and nothing else edits its logits
        self._add_request, self._sample = sampler.add_request, sampler.sample
        sampler.add_request, sampler.sample = self.add_request, self.sample

    def add_request(self, slot: int, params: SamplingParams) -> None:
        # vLLM's warm-up requests have no stamp, and must still reach vLLM's own kernels.
        if policy.STAMP not in (params.extra_args or {}) or not self._marker.marks(params):
            self._is_direct[slot] = False
            self._add_request(slot, params)
            return
        # vLLM gets a copy with nothing to truncate. The temperature stays, as drafting reads it.
        untruncated = copy(params)
        untruncated.min_p, untruncated.top_k, untruncated.top_p = 0.0, 0, 1.0
        policy.stamp(untruncated, policy.Outcome.OPTED_OUT)
        self._add_request(slot, untruncated)
        self._is_direct[slot] = not self._sampler.may_mask_logits[slot]
        self._marker.add_request(slot, params)
        self._sampler.needs_logits_processing[slot] = self._sampler.may_mask_logits[slot] = True

    def sample(self, logits: torch.Tensor, *layout: Any, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        row_slots, _, slots_on_host, positions, input_ids, draft_depths, lengths = layout
        is_direct, is_processed = self._is_direct[slots_on_host], self._sampler.needs_logits_processing
        if not is_direct.any() or len(logits) != len(is_direct):
            return self._sample(logits, *layout, **options)
        others = np.flatnonzero(~is_direct)
        is_worth_a_copy = is_direct.sum() >= _ROWS_WORTH_A_COPY + len(others) / 4
        if not is_worth_a_copy and is_processed[slots_on_host[others]].any():
            return self._sample(logits, *layout, **options)  # vLLM processes the whole batch anyway

        drawn = self._marker.drawer.draw(logits, row_slots, positions, input_ids, draft_depths)
        if len(others) and is_worth_a_copy:
            rows = torch_utils.async_tensor_h2d(others, device=logits.device, dtype=torch.int64)
            slots = row_slots[rows]
            # Without drafts every depth is 0.
            rest = positions[rows], input_ids[rows], draft_depths[: len(others)], lengths[others]
            drawn[rows] = self._sample(logits[rows], slots, slots, slots_on_host[others], *rest, **options)[0]
        elif len(others):
            is_processed[slots_on_host] = False  # for this call, so that vLLM samples the raw logits
            drawn = torch.where(drawn < 0, self._sample(logits, *layout, **options)[0], drawn)
            is_processed[slots_on_host] = is_direct
        return drawn, logits  # only the refused logprob modes read processed logits
