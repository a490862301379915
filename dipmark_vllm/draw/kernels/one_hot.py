"""Turn a drawn token into logits that leave vLLM's sampler no other choice."""

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.summary import NO_LOGIT


@triton.jit
def one_hot_kernel(
    logits: tl.tensor, row_stride: tl.tensor, drawn: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    token = tl.load(drawn + row)
    if token >= 0:
        ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        tl.store(logits + row * row_stride + ids, tl.where(ids == token, 0.0, NO_LOGIT), mask=ids < COLUMNS)
