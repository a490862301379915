"""Runs vLLM's CUDA wheel on a CPU, for trying things out and for tests.

The scheduler, model runner and sampler stay vLLM's own, with their kernels in Triton's interpreter. This
module supplies, in PyTorch, the compiled CPU operators that the wheel lacks. Attention is plain causal only.
"""

from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip  # it patches torch, so it comes first

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops
from vllm.triton_utils import tl, tldevice
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel, logprob

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.plugin import worker


class Worker(worker.Worker, CPUWorker):
    pass


def _write_cache(*tensors: torch.Tensor, **_: Any) -> None:
    """The caches are [blocks, heads, block size, head size]."""
    key, value, key_cache, value_cache, slots, *_others = tensors
    is_real = slots >= 0
    block, offset = slots[is_real] // key_cache.shape[2], slots[is_real] % key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[block, :, offset] = new[: len(slots)][is_real]


def _read_cache(cache: torch.Tensor, table: torch.Tensor, length: int) -> torch.Tensor:
    size = cache.shape[2]
    blocks = table[: -(-length // size)].tolist()
    return torch.cat([cache[block, :, : length - place * size] for place, block in enumerate(blocks)], dim=1)


def _attend(*, query: torch.Tensor, output: torch.Tensor, block_table: torch.Tensor, **step: Any) -> None:
    is_plain = step["causal"] and step["sliding_window"] == -1 and not step["softcap"]
    if not is_plain or step["alibi_slopes"] is not None or step["s_aux"] is not None:
        raise DipmarkError(
            "Without a GPU, only models with plain causal attention run. Use vLLM's CPU build."
        )
    bounds = step["query_start_loc"].tolist()
    for table, length, start, end in zip(
        block_table, step["seq_lens"].tolist(), bounds, bounds[1:], strict=False
    ):
        if start == end:
            continue
        keys, values = (_read_cache(step[name], table, length) for name in ("key_cache", "value_cache"))
        visible = torch.arange(length) <= torch.arange(length - (end - start), length)[:, None]
        attended = scaled_dot_product_attention(
            query[start:end].movedim(1, 0)[None],
            keys[None],
            values[None],
            visible,
            scale=step["scale"],
            enable_gqa=True,
        )
        output[start:end] = attended[0].movedim(0, 1)


class _WholeRows:
    """vLLM's Gumbel kernel with one program a row: the interpreter pays by the program."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, int]) -> Any:
        def launch(*arguments: Any, BLOCK_SIZE: int, **options: Any) -> None:
            block_maxima = arguments[2]
            block_maxima.fill_(-torch.inf)  # the blocks that do not run must not win
            self._kernel[grid[0], 1](
                *arguments, BLOCK_SIZE=BLOCK_SIZE << (grid[1] - 1).bit_length(), **options
            )

        return launch


def _token_logprobs(logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    """In the interpreter, a prompt's logprobs would take a hundred times as long as the model."""
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


class _Ranks:
    """Stands in for vLLM's kernel, for the same reason."""

    def __getitem__(self, grid: tuple[int]) -> Any:
        def launch(*arguments: Any, **_: Any) -> None:
            ranks, logits, _stride, token_ids, _vocabulary = arguments
            ranks.copy_((logits >= logits.gather(-1, token_ids.long()[:, None])).sum(-1))

        return launch


torch.ops._C.init_cpu_memory_env = lambda _: None
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = _write_cache
_cpu_ops.cpu_attention_with_kv_cache = _attend
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
gumbel._gumbel_sample_kernel = _WholeRows(gumbel._gumbel_sample_kernel)
logprob.compute_token_logprobs = _token_logprobs
logprob._ranks_kernel = _Ranks()
tldevice.log1p = lambda x: tl.log(1 + x)  # probabilistic drafts need it, and the interpreter has none
