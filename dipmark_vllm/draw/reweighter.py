"""The marked distribution of a batch of growing sequences, computed on their device, with no host sync."""

import torch

from dipmark_vllm.draw.triton_drawer import Tiles, TritonDrawer
from dipmark_vllm.scheme import Request, Sampling, Watermark

_ROOM_TO_GROW = 1024  # tokens, beyond which the histories are made anew


class DeviceReweighter:
    """Where over 256 tokens are possible, the result is a sample of the marked distribution, equal to it on
    average. A sequence may step back, as after a rejected draft; its history then starts over."""

    def __init__(self, watermark: Watermark, prompt_length: int, tiles: Tiles = Tiles()) -> None:  # noqa: B008
        self._watermark = watermark
        self._prompt_length = prompt_length
        self._tiles = tiles
        self._token_ids = torch.empty(0, 0)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows, length = input_ids.shape
        if length > self._token_ids.shape[1]:
            self._make_room(rows, 2 * length + _ROOM_TO_GROW, scores)
        self._token_ids[:, :length] = input_ids
        positions = torch.full_like(self._slots, length - 1)
        # Triton launches on the current device, and a model may be spread over several.
        with torch.cuda.device_of(scores):
            self._drawer.draw(scores.contiguous(), self._slots, positions, self._no_drafts, self._no_drafts)
        return self._drawer.marked_distribution(rows).log().to(scores.dtype)

    def _make_room(self, rows: int, length: int, scores: torch.Tensor) -> None:
        self._token_ids = torch.zeros(rows, length, dtype=torch.int32, device=scores.device)
        self._slots = torch.arange(rows, device=scores.device)
        self._no_drafts = torch.zeros(rows, dtype=torch.int32, device=scores.device)
        self._drawer = TritonDrawer(self._token_ids, scores.shape[1], tiles=self._tiles)
        # From torch's generator, so that `torch.manual_seed` repeats a reply.
        for slot, seed in enumerate(torch.randint(2**62, (rows,), device="cpu").tolist()):
            self._drawer.admit(slot, Request(self._watermark, Sampling(), seed, self._prompt_length))
        self._drawer.flush()
