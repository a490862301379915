"""vLLM's worker: its model runner, its ranks, and the memory that it shares with the device."""

from typing import Any, TypeVar

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from dipmark_vllm.plugin.vllm_internals import require_members

T = TypeVar("T")


def worker_class() -> Any:
    from vllm.v1.worker.gpu_worker import Worker

    return Worker


class ModelRunner:
    """That of a worker whose model is loaded."""

    def __init__(self, worker: Any) -> None:
        require_members(worker, "model_runner", "vllm_config")
        self._runner = worker.model_runner
        self.config = worker.vllm_config

    def last_processor(self) -> Any:
        """None in a worker that does not sample."""
        sampler = getattr(self._runner, "sampler", None)
        return getattr(sampler, "logits_processors", [None])[-1]

    def current_sampler(self) -> Any:
        return self._runner.sampler

    def current_speculator(self) -> Any:
        require_members(self._runner, "speculator")
        return self._runner.speculator

    def replace_sampler(self, sampler: Any) -> None:
        require_members(self._runner, "rejection_sampler")
        verifier = self._runner.rejection_sampler
        if verifier is not None:
            require_members(verifier, "sampler")
            verifier.sampler = sampler
        self._runner.sampler = sampler


class HostMemory:
    """Makes int32 tensors in host memory that the device can reach. They live as long as this does."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.owners: list[Any] = []  # the device's view does not own the memory

    def __call__(self, shape: tuple[int, int]) -> torch.Tensor:
        self.owners.append(StagedWriteTensor(shape, torch.int32, self._device, uva_instead_of_gpu=True))
        return self.owners[-1].gpu


def is_last_pipeline_stage() -> bool:
    return get_pp_group().is_last_rank


def first_ranks(value: T) -> T:
    """The first tensor-parallel rank's `value`. Every rank must call this at the same point."""
    return get_tp_group().broadcast_object(value)
