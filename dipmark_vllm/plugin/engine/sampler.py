"""The fast path: vLLM's sampler, handed the drawn token where the plain path gives it a one-hot row.

That skips vLLM's float32 copy, its second truncation and its Gumbel noise. The draw is the processor's own.
"""

from copy import copy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm import SamplingParams

from dipmark_vllm.plugin.deciding.decision import Decision, Outcome, as_decided, stamp, stamped
from dipmark_vllm.plugin.vllm_internals.sampler import AdoptedSampler, Layout, to_device

if TYPE_CHECKING:
    from dipmark_vllm.plugin.processor import DipmarkProcessor

# In a mixed batch vLLM samples either a copy of the other rows, or all rows. On an H100 the copy costs what
# sampling this many rows does, plus a quarter of a row for each one copied.
_ROWS_WORTH_A_COPY = 32


class MarkingSampler(AdoptedSampler):
    """Stands in for `sampler`, whose last logits processor is `processor`.

    A request is "direct" if it is marked and nothing else edits its logits. vLLM has nothing to
    process for it.
    """

    def __init__(self, sampler: Any, processor: "DipmarkProcessor") -> None:
        super().__init__(sampler)
        self._processor = processor
        self._is_direct = np.zeros_like(processor.is_marked)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        decision = self._processor.decision_for(sampling_params)
        # vLLM verifies a keyed draft at the temperature that it was given, so it must know of a raised one.
        decided = as_decided(sampling_params, decision)
        # vLLM's warm-up requests have no stamp, and must still reach vLLM's own kernels.
        if decision.key_id is None or stamped(sampling_params) is None:
            self._is_direct[req_idx] = False
            super().add_request(req_idx, decided)
            return
        super().add_request(req_idx, _with_nothing_to_do(decided))
        has_other_edits = self.has_edits(req_idx)
        self._processor.add_request(req_idx, decided)
        self._is_direct[req_idx] = not has_other_edits
        self.set_marked(req_idx, is_processed=has_other_edits)

    def sample(
        self, logits: torch.Tensor, *layout_fields: Any, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layout = Layout(*layout_fields)
        is_direct = self._is_direct[layout.slots_on_host]
        if not is_direct.any() or len(logits) != len(is_direct):
            return super().sample(logits, *layout, **options)
        others = np.flatnonzero(~is_direct)
        is_worth_a_copy = is_direct.sum() >= _ROWS_WORTH_A_COPY + len(others) / 4
        if not is_worth_a_copy and self.processes(layout):
            return super().sample(logits, *layout, **options)  # vLLM processes the whole batch anyway

        drawn = self._draw(logits, layout)
        if len(others) and is_worth_a_copy:
            rows = to_device(others, logits.device)
            drawn[rows] = super().sample(logits[rows], *layout.of_rows(rows, others), **options)[0]
        elif len(others):
            drawn = torch.where(drawn < 0, self.sample_unprocessed(logits, layout), drawn)
        return drawn, logits  # only the refused logprob modes read processed logits

    def apply_sampling_params(
        self, logits: torch.Tensor, *layout_fields: Any, **options: Any
    ) -> torch.Tensor:
        """Drafts are verified against what this returns, so there a direct request needs its one-hot rows."""
        layout = Layout(*layout_fields)
        if self.processes(layout) or not self._is_direct[layout.slots_on_host].any():
            return super().apply_sampling_params(logits, *layout, **options)
        drawn = self._draw(logits, layout)
        one_hot = torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format)
        if not self._is_direct[layout.slots_on_host].all():  # otherwise every row is overwritten
            one_hot.copy_(logits)
        self._processor.drawer.force(one_hot, drawn)
        return one_hot

    def _draw(self, logits: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self._processor.drawer.draw(
            logits, layout.row_slots, layout.positions, layout.input_ids, layout.draft_depths
        )


def _with_nothing_to_do(params: SamplingParams) -> SamplingParams:
    """A copy with nothing to truncate and nothing to mark. The temperature stays, as drafting reads it."""
    idle = copy(params)
    idle.min_p, idle.top_k, idle.top_p = 0.0, 0, 1.0
    stamp(idle, Decision(Outcome.OPTED_OUT, "requested"))
    return idle
