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


class _Rows(NamedTuple):
    slots: torch.Tensor
    positions: torch.Tensor
    input_ids: torch.Tensor
    draft_depths: torch.Tensor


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
        self.host_memory = host_memory  # kept, as it may own what it has handed out
        self._width = max(32, triton.next_power_of_2(triton.cdiv(vocab_size, MAX_CHUNKS)))
        self._chunks = triton.cdiv(vocab_size, 16 * self._width) * 16  # keeps every row aligned
        self._rows_per_request = triton.next_power_of_2(rows_per_request)
        self._admissions = count(1)
        # Only NVIDIA's compiler knows this option.
        self._register_limit = {} if torch.version.hip else {"maxnreg": tiles.nucleus_registers}

        slot_count, max_length = token_ids.shape
        self._no_slot = slot_count  # one more, which is never admitted, for the rows that pad a batch
        self._staged = torch.zeros(
            slot_count + 1, fields.REQUEST_FIELDS.value, dtype=torch.int64, device="cpu"
        )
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
        logits = self._covering_vocabulary(logits)
        scratch = self._scratch_for(len(logits))
        self._summarise(logits, _Rows(slots, positions, input_ids, draft_depths), scratch)
        return self._draw_from_summary(logits, slots, positions, scratch)

    def draft(
        self,
        logits: torch.Tensor,  # [requests, vocab] of a drafter
        slots: torch.Tensor,  # [requests], and -1 for padding
        lengths: torch.Tensor,  # [requests] of the prompt and the final tokens
        drafts: torch.Tensor,  # [requests, steps], of which those before `step` are set
        step: torch.Tensor,  # one number
    ) -> torch.Tensor:
        """The token that `draw` would give after those drafts, if these were the target's logits; or -1."""
        logits = self._covering_vocabulary(logits)
        requests, depths = len(slots), self._rows_per_request
        slots = torch.where(slots < 0, self._no_slot, slots).long()
        last_positions = lengths.long() - 1
        step = step.long().reshape(1).clamp(max=depths - 1)

        # The history works on all of a request's depths at once, so it gets rows as verification would have.
        depth = torch.arange(depths, dtype=torch.int32, device=self._device).expand(requests, depths)
        input_ids = torch.zeros(requests, depths, dtype=torch.int32, device=self._device)
        input_ids[:, 1 : 1 + drafts.shape[1]] = drafts[:, : depths - 1]
        columns = (slots[:, None].expand(requests, depths), last_positions[:, None] + depth, input_ids, depth)
        every_depth = _Rows(*(column.contiguous().flatten() for column in columns))
        keys = torch.empty(requests, depths, fields.MAX_WINDOW.value, dtype=torch.int32, device=self._device)
        scratch = self._scratch_for(requests)
        self._summarise(logits, every_depth, scratch._replace(texture_keys=keys), history_only=True)

        scratch.texture_keys[:requests] = keys.index_select(1, step)[:, 0]
        positions = last_positions + step
        no_history = torch.ones(requests, dtype=torch.int32, device=self._device)  # it runs at depth 0 only
        self._summarise(logits, _Rows(slots, positions, no_history, no_history), scratch)
        return self._draw_from_summary(logits, slots, positions, scratch)

    def marked_distribution(self, rows: int) -> torch.Tensor:
        """[rows, vocab]: what the last call drew from. It must have had no more rows than there are slots."""
        scratch = self.scratch
        counts = scratch.plans[:rows, fields.PARTICLE_COUNT.value, None]
        exists = torch.arange(fields.PARTICLES.value, device=self._device) < counts
        tokens = torch.where(exists, scratch.particle_tokens[:rows], 0).clamp(max=self._vocab_size - 1)
        masses = torch.where(exists, scratch.particle_masses[:rows], 0)
        return self._zeros(torch.float32, rows, self._vocab_size).scatter_add_(1, tokens.long(), masses)

    def force(self, logits: torch.Tensor, drawn: torch.Tensor) -> None:
        """Leave each marked row nothing but its drawn token, in any columns past the vocabulary too."""
        rows, columns = logits.shape
        grid = (rows, triton.cdiv(columns, self._tiles.one_hot))
        one_hot_kernel[grid](logits, logits.stride(0), drawn, columns, self._tiles.one_hot)

    def _covering_vocabulary(self, logits: torch.Tensor) -> torch.Tensor:
        """The kernels read one column for each token. They ignore any others, and must find them all."""
        lacking = self._vocab_size - logits.shape[1]
        if lacking <= 0:
            return logits
        return torch.nn.functional.pad(logits, (0, lacking), value=-torch.inf)

    def _scratch_for(self, rows: int) -> Scratch:
        """Only speculative steps have more rows than slots."""
        return self.scratch if rows <= len(self.scratch.plans) else self._allocate(rows)

    def _summarise(
        self, logits: torch.Tensor, rows: _Rows, scratch: Scratch, history_only: bool = False
    ) -> None:
        tiles, count = self._tiles, len(rows.slots)
        programs = 1 if history_only else 1 + -(-self._chunks * self._width // tiles.summary)
        # fmt: off
        summary_kernel[(count, programs)](
            logits, logits.stride(0), self._requests, *rows, count,
            self._token_ids, self._histories, self._cursors, self._token_ids.shape[1],
            scratch.texture_keys, scratch.chunk_peaks, scratch.chunk_masses,
            self._vocab_size, self._width, self._chunks, tiles.summary // self._width, self._rows_per_request,
            num_warps=tiles.summary_warps,
        )
        # fmt: on

    def _draw_from_summary(
        self, logits: torch.Tensor, slots: torch.Tensor, positions: torch.Tensor, scratch: Scratch
    ) -> torch.Tensor:
        rows, stride = len(logits), logits.stride(0)
        tiles, requests, width = self._tiles, self._requests, self._width
        shape = (self._vocab_size, width, self._chunks)
        search_steps = (self._chunks - 1).bit_length()
        particles = (scratch.particle_tokens, scratch.particle_masses)
        drawn = torch.empty(rows, dtype=torch.int64, device=self._device)
        # fmt: off
        nucleus_kernel[(rows,)](
            logits, stride, requests, slots, scratch.chunk_peaks, scratch.chunk_masses, scratch.shortlists,
            scratch.chunk_weights, scratch.plans, *shape, 1 << search_steps, tiles.nucleus // width,
            num_warps=tiles.nucleus_warps, **self._register_limit,
        )
        particles_kernel[(rows, fields.PARTICLES.value * width // tiles.particles)](
            logits, stride, requests, slots, positions, scratch.chunk_weights, scratch.plans, *particles,
            *shape, search_steps, tiles.particles // width, num_warps=tiles.particles_warps,
        )
        reweight_kernel[(rows,)](
            requests, slots, positions, scratch.texture_keys, scratch.plans, *particles, drawn,
            num_warps=tiles.reweight_warps,
        )
        # fmt: on
        return drawn

    def _allocate(self, rows: int) -> Scratch:
        def table(dtype: torch.dtype, columns: int) -> torch.Tensor:
            return torch.empty(rows, columns, dtype=dtype, device=self._device)

        return Scratch(
            texture_keys=table(torch.int32, fields.MAX_WINDOW.value),
            chunk_peaks=table(torch.float32, self._chunks),
            chunk_masses=table(torch.float32, self._chunks),
            shortlists=table(torch.int32, self._chunks),
            chunk_weights=table(torch.int32, self._chunks),
            plans=table(torch.float64, fields.PLAN_FIELDS.value),
            particle_tokens=table(torch.int32, fields.PARTICLES.value),
            particle_masses=table(torch.float32, fields.PARTICLES.value),
        )

    def _zeros(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)
