"""Reading many cuts of one text for the price of the longest."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.models.base import LanguageModel, ModelError, Piece, Predictions, Prompt


class PrefixReader(LanguageModel):
    """A model's predictions for a text's first tokens do not depend on what follows them."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.name = model.name
        self.context_length = model.context_length

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return self._model.encode(text, special_tokens)

    def encode_chat(self, prompt: Prompt) -> list[int] | None:
        return self._model.encode_chat(prompt)

    def predict(self, pieces: Sequence[Piece]) -> list[Predictions | ModelError]:
        return self._model.predict(pieces)

    def read(
        self, texts: Sequence[NDArray[np.uint32]], prompts: Sequence[Prompt | None]
    ) -> list[Predictions | ModelError]:
        def begins_with(whole: int, cut: int) -> bool:
            return prompts[whole] == prompts[cut] and np.array_equal(
                texts[whole][: len(texts[cut])], texts[cut]
            )

        wholes: list[int] = []
        whole_of = {}
        for number in sorted(range(len(texts)), key=lambda number: -len(texts[number])):
            whole_of[number] = next((whole for whole in wholes if begins_with(whole, number)), number)
            if whole_of[number] == number:
                wholes.append(number)
        answers = self._model.read([texts[whole] for whole in wholes], [prompts[whole] for whole in wholes])
        by_whole = dict(zip(wholes, answers, strict=True))
        return [_first(by_whole[whole_of[number]], len(ids)) for number, ids in enumerate(texts)]


def _first(answer: Predictions | ModelError, count: int) -> Predictions | ModelError:
    if isinstance(answer, ModelError):
        return answer
    return Predictions(answer.logprobs[:count], answer.rivals[:count], answer.rival_logprobs[:count])
