"""vLLM's sampler, with its state under names of our own."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.sample.sampler import Sampler

from dipmark_vllm.plugin.vllm_internals import VllmChanged, require_members, require_parameters

_LAYOUT = (
    "expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids expanded_local_pos seq_lens_upper_bound_np"
)
_PARAMETERS = {
    "add_request": "req_idx sampling_params",
    "sample": f"logits {_LAYOUT} return_logprobs",
    "apply_sampling_params": f"logits {_LAYOUT} skip_top_k_top_p",
    "_sample_random": (
        "processed_logits expanded_idx_mapping idx_mapping_np pos top_k top_p use_fused_sampler"
    ),
}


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


class AdoptedSampler(Sampler):
    """Takes over the state of vLLM's own `sampler`. A subclass may override the methods in `_PARAMETERS`."""

    def __init__(self, sampler: Any) -> None:
        if type(sampler) is not Sampler:
            raise VllmChanged(f"this model has a sampler of its own, {type(sampler).__name__}")
        require_members(sampler, "needs_logits_processing", "may_mask_logits", *_PARAMETERS)
        for name, parameters in _PARAMETERS.items():
            require_parameters(getattr(sampler, name), parameters)
        self.__dict__.update(vars(sampler))

    def has_edits(self, slot: int) -> bool:
        """Whether a processor or a setting masks this request's logits."""
        return bool(self.may_mask_logits[slot])

    def set_marked(self, slot: int, *, is_processed: bool) -> None:
        self.needs_logits_processing[slot] = is_processed
        self.may_mask_logits[slot] = True  # where drafts are verified, its rows become one-hot

    def processes(self, layout: Layout) -> bool:
        """Whether vLLM runs the logits processors, ours included, on this batch."""
        return bool(self.needs_logits_processing[layout.slots_on_host].any())

    def sample_unprocessed(self, logits: torch.Tensor, layout: Layout) -> torch.Tensor:
        """vLLM's own draw from raw logits, as for a batch in which no request has a setting."""
        place = layout.row_slots, layout.slots_on_host, layout.positions
        return self._sample_random(logits, *place, None, None, False)[0]


def to_device(rows: NDArray[np.intp], device: torch.device) -> torch.Tensor:
    """It does not wait for the device."""
    return async_tensor_h2d(rows, device=device, dtype=torch.int64)
