"""The one pass over all logits: the peak of every chunk, and its mass relative to that peak."""

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.fields import ADMISSION, TEMPERATURE, real_field, row_request
from dipmark_vllm.draw.kernels.history import Batch, Slot, find_texture_keys

NO_LOGIT = tl.constexpr(float("-inf"))
_HIGHEST = tl.constexpr(3.4028234663852886e38)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_chunks(
    logits: tl.tensor, chunks: tl.tensor, wanted: tl.tensor, VOCAB: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Float32 [chunks, WIDTH], with NaN and absent tokens as −inf, and +inf as the highest finite value."""
    ids = chunks[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.load(logits + ids, mask=wanted[:, None] & (ids < VOCAB), other=NO_LOGIT).to(tl.float32)
    return tl.where(x > NO_LOGIT, tl.minimum(x, _HIGHEST), NO_LOGIT)


@triton.jit
def bits_per_logit(request: tl.tensor) -> tl.tensor:
    return _LOG2_E / real_field(request, TEMPERATURE)


@triton.jit
def mass_of(x: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Probability relative to that of a token at `peak`; `scale` is `bits_per_logit`."""
    return tl.exp2((x - tl.maximum(peak, -_HIGHEST)) * scale)


@triton.jit(
    do_not_specialize=["row_count", "max_length"],
    do_not_specialize_on_alignment=["slots", "positions", "input_ids", "draft_depths"],
)
def summary_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    requests: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    input_ids: tl.tensor,
    draft_depths: tl.tensor,
    row_count: tl.tensor,
    token_ids: tl.tensor,  # [slots, max_length]
    histories: tl.tensor,  # [slots, 2 * max_length]
    cursors: tl.tensor,  # [slots, 2]
    max_length: tl.tensor,
    texture_keys: tl.tensor,  # out [rows, MAX_WINDOW]
    chunk_peaks: tl.tensor,  # out [rows, CHUNKS]
    chunk_masses: tl.tensor,  # out [rows, CHUNKS]
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    TILE: tl.constexpr,
    ROWS_PER_REQUEST: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    request = row_request(requests, slots, row)
    if tl.load(request + ADMISSION) == 0:
        return
    # The history mostly waits for host memory, so it rides along as one more program of the row.
    if tl.program_id(1) == 0:
        if tl.load(draft_depths + row) == 0:
            number = tl.load(slots + row)
            slot = Slot(
                token_ids + number * max_length,
                histories + number * 2 * max_length,
                cursors + number * 2,
                max_length,
            )
            batch = Batch(positions, input_ids, draft_depths, row_count)
            find_texture_keys(request, row, batch, slot, texture_keys, ROWS_PER_REQUEST)
        return
    chunks = (tl.program_id(1) - 1) * TILE + tl.arange(0, TILE)
    exists = chunks < CHUNKS
    x = load_chunks(logits + row * row_stride, chunks, exists, VOCAB, WIDTH)
    peaks = tl.max(x, 1)
    masses = tl.sum(mass_of(x, peaks[:, None], bits_per_logit(request)), 1)
    tl.store(chunk_peaks + row * CHUNKS + chunks, peaks, mask=exists)
    tl.store(chunk_masses + row * CHUNKS + chunks, masses, mask=exists)
