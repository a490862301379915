"""Each slot's history: an open-addressed set of 32-bit tags of the texture keys that its reply has had.

One program owns a slot for the whole launch. Only final tokens enter the set, so a rejected draft leaves
no trace and a repeated launch changes nothing. Two texture keys share a tag about once in 10⁹ lookups;
that position is then sampled unmarked, which is still unbiased.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dipmark_vllm.draw.kernels.fields import (
    ADMISSION,
    MAX_WINDOW,
    PROMPT_LENGTH,
    SECRET_STATE,
    WINDOW,
)

_CATCH_UP = tl.constexpr(64)  # positions recorded at a time
_CLEAR = tl.constexpr(2048)


class Batch(NamedTuple):
    """Each has one entry a row."""

    positions: tl.tensor
    input_ids: tl.tensor
    draft_depths: tl.tensor
    row_count: tl.tensor


class Slot(NamedTuple):
    token_ids: tl.tensor  # [max_length], often in host memory
    cells: tl.tensor  # [2 * max_length]
    cursor: tl.tensor  # whose history the cells hold, and how many positions of it
    max_length: tl.tensor


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 32)) * 0x2545F4914F6CDD1D
    word = (word ^ (word >> 29)) * 0x5851F42D4C957F2D
    return word ^ (word >> 32)


@triton.jit
def _locate(keys: tl.tensor, request: tl.tensor, cell_count: tl.tensor) -> tl.tuple:
    """The first cell and the nonzero tag of each row of `keys`. Salted, so that no reply can crowd a cell."""
    salt = tl.load(request + SECRET_STATE).to(tl.uint64)
    placed = keys.to(tl.int64) * MAX_WINDOW + tl.arange(0, MAX_WINDOW)[None, :]
    digest = _scramble(tl.sum(_scramble(placed.to(tl.uint64) + salt), 1))
    return (((digest >> 32) * cell_count.to(tl.uint64)) >> 32).to(tl.int32), digest.to(tl.int32) | 1


@triton.jit
def _insert(
    cells: tl.tensor, cell_count: tl.tensor, at: tl.tensor, tag: tl.tensor, pending: tl.tensor
) -> None:
    # No atomics, as the set may be in host memory: lanes race for an empty cell and read back who won.
    while tl.max(pending.to(tl.int32), 0) > 0:
        is_empty = tl.load(cells + at, mask=pending, other=1) == 0
        tl.debug_barrier()
        tl.store(cells + at, tag, mask=pending & is_empty)
        tl.debug_barrier()
        pending &= tl.load(cells + at, mask=pending, other=0) != tag
        at = tl.where(at + 1 == cell_count, 0, at + 1)


@triton.jit
def _contains(
    cells: tl.tensor, cell_count: tl.tensor, at: tl.tensor, tag: tl.tensor, pending: tl.tensor
) -> tl.tensor:
    found = tl.zeros_like(pending)
    while tl.max(pending.to(tl.int32), 0) > 0:
        occupant = tl.load(cells + at, mask=pending, other=0)
        found |= occupant == tag
        pending &= (occupant != tag) & (occupant != 0)
        at = tl.where(at + 1 == cell_count, 0, at + 1)
    return found


@triton.jit
def find_texture_keys(
    request: tl.tensor,
    row: tl.tensor,  # the request's first
    batch: Batch,
    slot: Slot,
    texture_keys: tl.tensor,  # out [rows, MAX_WINDOW], all -1 where the row is sampled unmarked
    ROWS_PER_REQUEST: tl.constexpr,
) -> None:
    cells, cursor = slot.cells, slot.cursor
    admission = tl.load(request + ADMISSION)
    window, prompt_length = tl.load(request + WINDOW), tl.load(request + PROMPT_LENGTH)
    reply = slot.token_ids + prompt_length
    length = tl.maximum(tl.load(batch.positions + row) + 1 - prompt_length, 0)
    cell_count = 2 * slot.max_length
    lane = tl.arange(0, MAX_WINDOW)[None, :]

    # This request's rows follow each other, and row d assumes d draft tokens.
    depth = tl.arange(0, ROWS_PER_REQUEST)
    is_own = tl.load(batch.draft_depths + row + depth, mask=row + depth < batch.row_count, other=-1) == depth
    index = length + depth[:, None] - window + lane
    wanted = is_own[:, None] & (lane < window)
    keys = tl.load(reply + index, mask=wanted & (index >= 0) & (index < length), other=0)
    keys += tl.load(batch.input_ids + row + 1 + index - length, mask=wanted & (index >= length), other=0)
    is_whole = is_own & (length + depth >= window) & (tl.min(keys, 1) >= 0)

    recorded = tl.load(cursor + 1)
    if (tl.load(cursor) != admission) | (recorded > length):
        recorded = tl.zeros_like(recorded)
        for first in range(0, cell_count, _CLEAR):
            cleared = first + tl.arange(0, _CLEAR)
            tl.store(cells + cleared, 0, mask=cleared < cell_count)
    tl.debug_barrier()
    tl.store(cursor, admission)
    tl.store(cursor + 1, length)
    for oldest in range(tl.maximum(recorded, window), length, _CATCH_UP):
        past = oldest + tl.arange(0, _CATCH_UP)
        present = (past < length)[:, None] & (lane < window)
        past_keys = tl.load(reply + past[:, None] - window + lane, mask=present, other=0)
        past_at, past_tag = _locate(past_keys, request, cell_count)
        _insert(cells, cell_count, past_at, past_tag, past < length)

    at, tag = _locate(keys, request, cell_count)
    in_drafts = (tag[:, None] == tag[None, :]) & (depth[None, :] < depth[:, None]) & is_whole[None, :]
    repeated = _contains(cells, cell_count, at, tag, is_whole) | (tl.max(in_drafts.to(tl.int32), 1) > 0)
    keys = tl.where((is_whole & ~repeated)[:, None], keys, -1)
    tl.store(texture_keys + (row + depth[:, None]) * MAX_WINDOW + lane, keys, mask=is_own[:, None])
