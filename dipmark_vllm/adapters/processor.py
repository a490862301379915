"""The reweight as a Transformers logits processor. It is unbiased only as the last processor."""

import numpy as np
import torch
from transformers import LogitsProcessor

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.scheme import History, Sampling, Watermark


class DipmarkLogitsProcessor(LogitsProcessor):
    """Serves one `generate` call: what its first call is given is the prompt."""

    def __init__(self, watermark: Watermark) -> None:
        self._watermark = watermark
        self._recorded: torch.Tensor | None = None  # [rows, tokens], all that the histories have seen
        self._prompt_length = 0
        self._histories: list[History] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if input_ids.ndim != 2:
            raise DipmarkError("Continuous batching hides each reply's tokens, so it cannot be marked.")
        self._catch_up(input_ids)
        logits = scores.detach().to("cpu", torch.float32, copy=True)
        for history, row in zip(self._histories, logits.numpy(), strict=True):
            if (texture_key := history.texture_key()) is None:
                continue
            tokens, p = Sampling().distribution(row)  # `generate` has applied temperature and truncation
            if len(tokens) > 1:
                with np.errstate(divide="ignore"):
                    row[tokens] = np.log(self._watermark.reweight(texture_key, tokens, p))
        return logits.to(scores)

    def _catch_up(self, input_ids: torch.Tensor) -> None:
        if self._recorded is None:
            self._prompt_length = input_ids.shape[1]
        # Assisted decoding takes rejected drafts back, and then the histories start over.
        if self._recorded is None or not torch.equal(input_ids[:, : self._recorded.shape[1]], self._recorded):
            self._histories = [History(self._watermark.window) for _ in range(len(input_ids))]
        unseen = input_ids[:, self._prompt_length + self._histories[0].length :].tolist()
        for history, tokens in zip(self._histories, unseen, strict=True):
            history.extend(tokens)
        self._recorded = input_ids.clone()
