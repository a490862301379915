"""The worker class that `dipmark serve` passes to vLLM: its own, with the faster path installed."""

import inspect
from typing import Any

from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.sample.sampler import Sampler

from dipmark_vllm.plugin.shortcut import Shortcut
from dipmark_vllm.plugin.startup import logger

_SAMPLE_PARAMETERS = (
    "self logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids expanded_local_pos "
    "seq_lens_upper_bound_np return_logprobs"
)


def install_shortcut(sampler: Any) -> None:
    """Where the sampler is not the one that the shortcut was written for, the plain path stays."""
    last = getattr(sampler, "logits_processors", [None])[-1]
    if (marker := getattr(last, "marker", None)) is None:
        return
    parameters = " ".join(inspect.signature(Sampler.sample).parameters)
    if type(sampler) is Sampler and parameters == _SAMPLE_PARAMETERS and hasattr(sampler, "may_mask_logits"):
        Shortcut(sampler, marker)
        logger.info("DiPmark hands its tokens straight to the sampler.")
    else:
        logger.warning("DiPmark does not know this sampler, and marks through the slower logits path.")


class Worker(gpu_worker.Worker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        install_shortcut(getattr(self.model_runner, "sampler", None))
