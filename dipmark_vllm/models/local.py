"""A model that runs in this process, in Transformers, on a GPU if there is one."""

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dipmark_vllm.models.base import RIVALS, LanguageModel, ModelError, Piece, Predictions, Prompt
from dipmark_vllm.models.loading import load

_PASS_TOKENS = {"cpu": 1024, "cuda": 4096}  # in one forward pass, padding included
_LONGEST_PADDING = 0.1  # as a share of the longest piece in a pass
_ROWS_AT_A_TIME = {"cpu": 16, "cuda": 1024}  # of logits in float32, which on a CPU should stay in its cache


class LocalModel(LanguageModel):
    def __init__(self, location: str, name: str | None = None) -> None:
        self._location = location
        self.name = name or location
        self._lock = threading.Lock()  # two passes at once would double the memory, and gain nothing
        self._tokenizer, self.network = load(location, self.name)
        self._device = self.network.device.type
        settings = self.network.config.get_text_config()
        self.context_length = getattr(settings, "max_position_embeddings", None) or 2048

    def __reduce__(self) -> tuple[Any, ...]:
        """Each process loads the weights for itself."""
        return LocalModel, (self._location, self.name)

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

    def encode_chat(self, prompt: Prompt) -> list[int] | None:
        if not self._tokenizer.chat_template:
            return None
        try:
            text = self._tokenizer.apply_chat_template(
                prompt.messages, add_generation_prompt=True, tokenize=False
            )
        except Exception:  # some templates refuse a system turn
            return None
        return self.encode(text)

    def predict(self, pieces: Sequence[Piece]) -> list[Predictions | ModelError]:
        answers: dict[int, Predictions | ModelError] = {}
        for numbers in self._passes(pieces):
            answers.update(zip(numbers, self._try_pass([pieces[number] for number in numbers]), strict=True))
        return [answers[number] for number in range(len(pieces))]

    def _passes(self, pieces: Sequence[Piece]) -> Iterator[list[int]]:
        """The pieces' numbers, in groups of about one length."""
        group: list[int] = []
        for number in sorted(range(len(pieces)), key=lambda number: -len(pieces[number].ids)):
            longest = len(pieces[group[0]].ids) if group else 0
            is_full = longest * (len(group) + 1) > _PASS_TOKENS[self._device]
            is_much_shorter = len(pieces[number].ids) < (1 - _LONGEST_PADDING) * longest
            if is_full or is_much_shorter:
                yield group
                group = []
            group.append(number)
        if group:
            yield group

    def _try_pass(self, pieces: list[Piece]) -> list[Predictions | ModelError]:
        try:
            with self._lock:
                return [*self._pass(pieces)]
        except Exception as error:  # such as a lack of memory
            cause = f"the model {self.name} failed: {error}"
        if len(pieces) == 1:
            return [ModelError(cause)]
        return [answer for piece in pieces for answer in self._try_pass([piece])]

    @torch.inference_mode()
    def _pass(self, pieces: list[Piece]) -> list[Predictions]:
        # Padding on the right needs no mask, as no token sees a later one.
        padded = np.zeros((len(pieces), len(pieces[0].ids)), np.int64)
        for row, piece in enumerate(pieces):
            padded[row, : len(piece.ids)] = piece.ids
        if padded.max() >= self.network.get_input_embeddings().num_embeddings:
            raise ModelError("the text has a token that is not in its vocabulary")  # a GPU would not recover
        ids = torch.from_numpy(padded).to(self._device)
        logits = self.network(input_ids=ids, use_cache=False).logits
        answers = []
        for row, piece in enumerate(pieces):
            end = len(piece.ids)
            start = end - piece.wanted
            answers.append(self._predictions(logits[row, start - 1 : end - 1], ids[row, start:end]))
        return answers

    def _predictions(self, logits: torch.Tensor, tokens: torch.Tensor) -> Predictions:
        parts = []
        rows = _ROWS_AT_A_TIME[self._device]
        for some_logits, some_tokens in zip(logits.split(rows), tokens.split(rows), strict=True):
            logprobs = some_logits.log_softmax(-1, dtype=torch.float32)
            likeliest = logprobs.topk(RIVALS)
            parts.append(
                (logprobs.gather(1, some_tokens[:, None])[:, 0], likeliest.indices, likeliest.values)
            )
        own, rivals, rival_logprobs = (torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True))
        return Predictions(own, rivals.astype(np.uint32), rival_logprobs)
