"""The fast path: vLLM's sampler, handed the drawn token where the plain path gives it a one-hot row.

That skips vLLM's float32 copy, its second truncation and its Gumbel noise. The draw is the same `Marker`'s.
"""

from copy import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm import SamplingParams

from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome, stamp, stamped
from dipmark_vllm.plugin.engine.marker import Marker
from dipmark_vllm.plugin.vllm_internals import Sampler

# In a mixed batch vLLM samples either a copy of the other rows, or all rows. On an H100 the copy costs what
# sampling this many rows does, plus a quarter of a row for each one copied.
_ROWS_WORTH_A_COPY = 32


class Layout(NamedTuple):
    """Which request each row of logits belongs to, in the order of `Sampler.sample`'s parameters."""

    row_slots: torch.Tensor  # [rows]
    slots: torch.Tensor  # [requests]
    slots_on_host: NDArray[np.integer]  # [requests]
    positions: torch.Tensor  # [rows]
    input_ids: torch.Tensor  # [rows]
    draft_depths: torch.Tensor  # [rows]
    lengths: NDArray[np.integer]  # [requests]

    def of_rows(self, rows: torch.Tensor, rows_on_host: NDArray[np.intp]) -> "Layout":
        """For a step without drafts, where rows are requests and every depth is 0."""
        slots = self.row_slots[rows]
        return Layout(
            slots,
            slots,
            self.slots_on_host[rows_on_host],
            self.positions[rows],
            self.input_ids[rows],
            self.draft_depths[: len(rows)],
            self.lengths[rows_on_host],
        )


class MarkingSampler(Sampler):
    """Takes over the state of `sampler`, whose last logits processor draws through `marker`.

    A request is "direct" if it is marked and nothing else edits its logits. vLLM has nothing to
    process for it.
    """

    def __init__(self, sampler: Sampler, marker: Marker) -> None:
        self.__dict__.update(vars(sampler))
        self._marker = marker
        self._is_direct = np.zeros_like(marker.is_marked)

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> None:
        stamped_decision = stamped(sampling_params)
        decision = stamped_decision or self._marker.decide_unstamped(sampling_params)
        as_drawn = _as_drawn(sampling_params, decision)
        # vLLM's warm-up requests have no stamp, and must still reach vLLM's own kernels.
        if stamped_decision is None or decision.key_id is None:
            self._is_direct[req_idx] = False
            super().add_request(req_idx, as_drawn)
            return
        super().add_request(req_idx, _with_nothing_to_do(as_drawn))
        has_other_edits = bool(self.may_mask_logits[req_idx])
        self._marker.add_request(req_idx, sampling_params)
        self._is_direct[req_idx] = not has_other_edits
        self.needs_logits_processing[req_idx] = has_other_edits
        self.may_mask_logits[req_idx] = True  # where drafts are verified, its rows become one-hot

    def sample(
        self, logits: torch.Tensor, *layout_fields: Any, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layout = Layout(*layout_fields)
        is_direct = self._is_direct[layout.slots_on_host]
        if not is_direct.any() or len(logits) != len(is_direct):
            return super().sample(logits, *layout, **options)
        others = np.flatnonzero(~is_direct)
        is_worth_a_copy = is_direct.sum() >= _ROWS_WORTH_A_COPY + len(others) / 4
        if not is_worth_a_copy and self._processes(layout):
            return super().sample(logits, *layout, **options)  # vLLM processes the whole batch anyway

        drawn = self._draw(logits, layout)
        if len(others) and is_worth_a_copy:
            rows = vllm_internals.async_tensor_h2d(others, device=logits.device, dtype=torch.int64)
            drawn[rows] = super().sample(logits[rows], *layout.of_rows(rows, others), **options)[0]
        elif len(others):
            place = layout.row_slots, layout.slots_on_host, layout.positions
            drawn = torch.where(drawn < 0, vllm_internals.sample_unprocessed(self, logits, *place), drawn)
        return drawn, logits  # only the refused logprob modes read processed logits

    def apply_sampling_params(
        self, logits: torch.Tensor, *layout_fields: Any, **options: Any
    ) -> torch.Tensor:
        """Drafts are verified against what this returns, so there a direct request needs its one-hot rows."""
        layout = Layout(*layout_fields)
        if self._processes(layout) or not self._is_direct[layout.slots_on_host].any():
            return super().apply_sampling_params(logits, *layout, **options)
        drawn = self._draw(logits, layout)
        one_hot = torch.empty_like(logits, dtype=torch.float32, memory_format=torch.contiguous_format)
        if not self._is_direct[layout.slots_on_host].all():  # otherwise every row is overwritten
            one_hot.copy_(logits)
        self._marker.drawer.force(one_hot, drawn)
        return one_hot

    def _processes(self, layout: Layout) -> bool:
        """Whether vLLM runs the logits processors, ours included, on this batch."""
        return bool(self.needs_logits_processing[layout.slots_on_host].any())

    def _draw(self, logits: torch.Tensor, layout: Layout) -> torch.Tensor:
        return self._marker.drawer.draw(
            logits, layout.row_slots, layout.positions, layout.input_ids, layout.draft_depths
        )


def _as_drawn(params: SamplingParams, decision: Decision) -> SamplingParams:
    """A copy with any raised settings. vLLM verifies a keyed draft at the temperature that it was given."""
    drawn = copy(params)
    for name, value in decision.raised.items():
        setattr(drawn, name, value)
    stamp(drawn, decision)
    return drawn


def _with_nothing_to_do(params: SamplingParams) -> SamplingParams:
    """A copy with nothing to truncate and nothing to mark. The temperature stays, as drafting reads it."""
    idle = copy(params)
    idle.min_p, idle.top_k, idle.top_p = 0.0, 0, 1.0
    stamp(idle, Decision(Outcome.OPTED_OUT, "requested"))
    return idle
