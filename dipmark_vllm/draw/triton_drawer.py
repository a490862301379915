"""The kernels' memory, and their launches."""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import torch
import triton

from dipmark_vllm.draw.kernels import fields
from dipmark_vllm.draw.kernels.nucleus import nucleus_kernel
from dipmark_vllm.draw.kernels.one_hot import one_hot_kernel
from dipmark_vllm.draw.kernels.particles import particles_kernel
from dipmark_vllm.draw.kernels.reweight import reweight_kernel
from dipmark_vllm.draw.kernels.summary import summary_kernel
from dipmark_vllm.scheme import Request

MAX_CHUNKS = 8192  # one program holds a value for every chunk of its row
MAX_DEVICE_HISTORY_BYTES = 256 << 20


class Tiles(NamedTuple):
    """Tokens that one program handles at a time, and the warps it has for them. Tuned on an H100."""

    summary: int = 4096
    summary_warps: int = 4
    nucleus: int = 2048
    nucleus_warps: int = 16
    nucleus_registers: int = 64  # so that two rows share a multiprocessor
    particles: int = 2048
    particles_warps: int = 2
    reweight_warps: int = 4
    one_hot: int = 4096


class Scratch(NamedTuple):
    texture_keys: torch.Tensor
    chunk_peaks: torch.Tensor
    chunk_masses: torch.Tensor
    shortlists: torch.Tensor
    chunk_weights: torch.Tensor
    plans: torch.Tensor
    particle_tokens: torch.Tensor
    particle_masses: torch.Tensor


class TritonDrawer:
    """Draws the tokens of marked requests. `token_ids` is [slots, max_length]: prompts and final tokens.

    `host_memory` makes an int32 tensor in host memory that the device can reach. Histories go there when
    they would take too much from the KV cache.
    """

    def __init__(
        self,
        token_ids: torch.Tensor,
        vocab_size: int,
        rows_per_request: int = 1,
        host_memory: Callable[[tuple[int, int]], torch.Tensor] | None = None,
        tiles: Tiles = Tiles(),  # noqa: B008
    ) -> None:
        self._token_ids, self._device, self._tiles = token_ids, token_ids.device, tiles
        self._vocab_size = vocab_size
        self._width = max(32, triton.next_power_of_2(triton.cdiv(vocab_size, MAX_CHUNKS)))
        self._chunks = triton.cdiv(vocab_size, 16 * self._width) * 16  # keeps every row aligned
        self._rows_per_request = triton.next_power_of_2(rows_per_request)
        self._admissions = count(1)

        slot_count, max_length = token_ids.shape
        self._staged = torch.zeros(slot_count, fields.REQUEST_FIELDS.value, dtype=torch.int64, device="cpu")
        self._staged_rows = self._staged.numpy()
        self._requests = self._staged.to(self._device, copy=True)
        self._cursors = self._zeros(torch.int64, slot_count, 2)
        shape = (slot_count, 2 * max_length)
        if host_memory and 4 * shape[0] * shape[1] > MAX_DEVICE_HISTORY_BYTES:
            self._histories = host_memory(shape)
        else:
            self._histories = self._zeros(torch.int32, *shape)
        self.scratch = self._allocate(slot_count)

    def admit(self, slot: int, request: Request | None) -> None:
        """Give `slot` to a marked request, or to one that is not ours. It takes effect at `flush`."""
        admitted = request and fields.pack_request(request, next(self._admissions), self._vocab_size)
        self._staged_rows[slot] = 0 if admitted is None else admitted

    def flush(self) -> None:
        # A fresh pinned copy, because earlier steps may still be in flight.
        staged = self._staged.pin_memory() if self._requests.is_cuda else self._staged
        self._requests.copy_(staged, non_blocking=True)

    def draw(
        self,
        logits: torch.Tensor,  # [rows, vocab], left as they are
        slots: torch.Tensor,  # [rows]
        positions: torch.Tensor,  # [rows] of the last token that the row has seen
        input_ids: torch.Tensor,  # [rows] that token, which is a draft where the depth is above 0
        draft_depths: torch.Tensor,  # [rows]
    ) -> torch.Tensor:
        """Each row's token, or -1 where its request is not marked."""
        rows, stride = len(logits), logits.stride(0)
        tiles, requests, width, chunks = self._tiles, self._requests, self._width, self._chunks
        shape = (self._vocab_size, width, chunks)
        search_steps = (chunks - 1).bit_length()
        # Only speculative steps have more rows than slots.
        s = self.scratch if rows <= len(self.scratch.plans) else self._allocate(rows)
        particles = (s.particle_tokens, s.particle_masses)
        drawn = torch.empty(rows, dtype=torch.int64, device=self._device)

        # fmt: off
        summary_kernel[(rows, 1 + -(-chunks * width // tiles.summary))](
            logits, stride, requests, slots, positions, input_ids, draft_depths, rows, self._token_ids,
            self._histories, self._cursors, self._token_ids.shape[1], s.texture_keys, s.chunk_peaks,
            s.chunk_masses, *shape, tiles.summary // width, self._rows_per_request,
            num_warps=tiles.summary_warps,
        )
        nucleus_kernel[(rows,)](
            logits, stride, requests, slots, s.chunk_peaks, s.chunk_masses, s.shortlists, s.chunk_weights,
            s.plans, *shape, 1 << search_steps, tiles.nucleus // width,
            num_warps=tiles.nucleus_warps, maxnreg=tiles.nucleus_registers,
        )
        particles_kernel[(rows, fields.PARTICLES.value * width // tiles.particles)](
            logits, stride, requests, slots, positions, s.chunk_weights, s.plans, *particles,
            *shape, search_steps, tiles.particles // width, num_warps=tiles.particles_warps,
        )
        reweight_kernel[(rows,)](
            requests, slots, positions, s.texture_keys, s.plans, *particles, drawn,
            num_warps=tiles.reweight_warps,
        )
        # fmt: on
        return drawn

    def force(self, logits: torch.Tensor, drawn: torch.Tensor) -> None:
        """Leave each marked row nothing but its drawn token."""
        grid = (len(logits), -(-self._vocab_size // self._tiles.one_hot))
        one_hot_kernel[grid](logits, logits.stride(0), drawn, self._vocab_size, self._tiles.one_hot)

    def _allocate(self, rows: int) -> Scratch:
        particles = fields.PARTICLES.value
        layout = (
            (torch.int32, fields.MAX_WINDOW.value),
            *((dtype, self._chunks) for dtype in (torch.float32, torch.float32, torch.int32, torch.int32)),
            (torch.float64, fields.PLAN_FIELDS.value),
            *((dtype, particles) for dtype in (torch.int32, torch.float32)),
        )
        return Scratch(*(torch.empty(rows, size, dtype=dtype, device=self._device) for dtype, size in layout))

    def _zeros(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)
