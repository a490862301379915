"""Batched decoding of a Transformers chat model, several times faster on a CPU than `generate`.

Rows share their prompt's prefill, finished rows leave the batch, and the cache grows in blocks.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedModel

from dipmark_vllm.models.loading import fastest_dtype

BLOCK = 16  # steps between two copies of the cache


def load_model(name: str, dtype: torch.dtype | None = None) -> PreTrainedModel:
    AttentionInterface.register("blocks", lambda *args, decoder, **kwargs: decoder.attend(*args, **kwargs))
    return AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype or fastest_dtype("cpu"), attn_implementation="blocks"
    )


class Decoder:
    """`logits` [rows, vocabulary] are those of the next token of the prompts numbered in `rows`."""

    def __init__(self, model: PreTrainedModel, prompts: list[list[int]]) -> None:
        self._model = model
        self._cache: dict[int, list[Tensor]] = {}  # layer: keys and values, [rows, kv heads, slots, dim]
        distinct = {prompt: i for i, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p) for p in distinct], batch_first=True)
        self._positions = torch.tensor([len(prompt) for prompt in distinct])
        self._slot = ids.shape[1]
        self._mask = torch.where(torch.arange(self._slot) < self._positions[:, None], 0, -torch.inf)
        hidden = model.model(ids, use_cache=False, decoder=self).last_hidden_state
        source = torch.tensor([distinct[tuple(prompt)] for prompt in prompts])
        self.logits = model.lm_head(hidden[torch.arange(len(ids)), self._positions - 1])[source]
        self.rows = torch.arange(len(prompts))
        self._grow(source)

    def advance(self, tokens: Tensor, unfinished: Tensor) -> None:
        """Feed each row its token. Both arguments have one entry a prompt."""
        if self._slot == self._mask.shape[1]:
            kept = unfinished[self.rows].nonzero()[:, 0]
            self.rows = self.rows[kept]
            self._grow(kept)
        self._mask[:, self._slot] = 0
        output = self._model(
            tokens[self.rows, None], position_ids=self._positions[:, None], use_cache=False, decoder=self
        )
        self.logits = output.logits[:, 0]
        self._slot += 1
        self._positions += 1

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, scaling: float, **__: Any) -> Any:
        if module.layer_idx not in self._cache:
            self._cache[module.layer_idx] = [k, v]
            attention = torch.nn.functional.scaled_dot_product_attention
            return attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None
        keys, values = self._cache[module.layer_idx]
        keys[:, :, self._slot], values[:, :, self._slot] = k[:, :, 0], v[:, :, 0]
        grouped = q.reshape(*k.shape[:2], -1, k.shape[3])  # [rows, kv heads, queries of each, dim]
        scores = torch.add(self._mask[:, None, None], grouped @ keys.transpose(2, 3), alpha=scaling)
        return (scores.softmax(-1).to(v.dtype) @ values).reshape(len(q), 1, -1, k.shape[3]), None

    def _grow(self, kept: Tensor) -> None:
        pad = torch.nn.functional.pad
        self._positions = self._positions[kept]
        self._mask = pad(self._mask[kept], (0, BLOCK), value=-torch.inf)
        for layer, pair in self._cache.items():
            self._cache[layer] = [pad(part.index_select(0, kept), (0, 0, 0, BLOCK)) for part in pair]
