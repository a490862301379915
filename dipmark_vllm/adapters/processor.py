"""The reweight as a Transformers logits processor. It is unbiased only as the last processor."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch
from transformers import LogitsProcessor

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.scheme import History, Sampling, Watermark

if TYPE_CHECKING:
    from dipmark_vllm.draw.reweighter import DeviceReweighter


class DipmarkLogitsProcessor(LogitsProcessor):
    """Serves one `generate` call: what its first call is given is the prompt.

    `generate` has applied temperature and truncation already, and draws from what this returns.
    """

    def __init__(self, watermark: Watermark) -> None:
        self._watermark = watermark
        self._reweighter: HostReweighter | DeviceReweighter | None = None

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.ndim != 2:
            raise DipmarkError("Continuous batching hides each reply's tokens, so it cannot be marked.")
        if self._reweighter is None:
            self._reweighter = self._reweighter_for(scores, prompt_length=input_ids.shape[1])
        return self._reweighter(input_ids, scores)

    def _reweighter_for(
        self, scores: torch.Tensor, prompt_length: int
    ) -> "HostReweighter | DeviceReweighter":
        if scores.is_cuda and find_spec("triton"):
            from dipmark_vllm.draw.reweighter import DeviceReweighter

            return DeviceReweighter(self._watermark, prompt_length)
        return HostReweighter(self._watermark, prompt_length)


class HostReweighter:
    def __init__(self, watermark: Watermark, prompt_length: int) -> None:
        self._watermark = watermark
        self._prompt_length = prompt_length
        self._recorded: torch.Tensor | None = None  # [rows, tokens], all that the histories have seen
        self._histories: list[History] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._catch_up(input_ids)
        logits = scores.detach().to("cpu", torch.float32, copy=True)
        for history, row in zip(self._histories, logits.numpy(), strict=True):
            if (texture_key := history.texture_key()) is None:
                continue
            tokens, p = Sampling().distribution(row)
            if len(tokens) > 1:
                with np.errstate(divide="ignore"):
                    row[tokens] = np.log(self._watermark.reweight(texture_key, tokens, p))
        return logits.to(scores)

    def _catch_up(self, input_ids: torch.Tensor) -> None:
        # Assisted decoding takes rejected drafts back, and then the histories start over.
        if self._recorded is None or not torch.equal(input_ids[:, : self._recorded.shape[1]], self._recorded):
            self._histories = [History(self._watermark.window) for _ in range(len(input_ids))]
        unseen = input_ids[:, self._prompt_length + self._histories[0].length :].tolist()
        for history, tokens in zip(self._histories, unseen, strict=True):
            history.extend(tokens)
        self._recorded = input_ids.clone()
