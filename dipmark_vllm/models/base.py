"""What every language model does alike: it reads a text in overlapping pieces, after any prompt."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.tokenizers.fingerprint import SAMPLES

RIVALS = 5  # the likeliest tokens that a model is asked for at each position

_PIECE_TOKENS = 1024  # longer pieces cost more a token, and predict hardly better
_OVERLAP_SHARE = 16  # a piece repeats 1/16 of its length from the one before
_LONGEST_PROMPT = 200_000  # characters; only a prompt's end fits into the model anyway
_ROUNDING = 0.02  # of a logprob
_LOWEST_BEST_LOGPROB = -17  # the likeliest token has at least an even share, even of 2**24 tokens


class ModelError(DipmarkError):
    """A model could not read a text."""


@dataclass(frozen=True)
class Prompt:
    """What was asked.

    It never holds an earlier reply: a marked one would make the weights depend on a key.
    """

    user: str
    system: str = ""

    @property
    def messages(self) -> list[dict[str, str]]:
        turns = (("system", _readable(self.system)), ("user", _readable(self.user)))
        return [{"role": role, "content": text} for role, text in turns if text]

    @property
    def plain(self) -> str:
        """For a model that has no chat template."""
        return "".join(f"{message['content']}\n\n" for message in self.messages)


class Predictions(NamedTuple):
    """What a model expected at each of n tokens."""

    logprobs: NDArray[np.float32]  # [n] of the token that stands there
    rivals: NDArray[np.uint32]  # [n, RIVALS], which may include that token
    rival_logprobs: NDArray[np.float32]  # [n, RIVALS]

    @classmethod
    def certain(cls, count: int) -> Self:
        """Tokens that had no rival, and so carry no evidence."""
        rivals = np.zeros((count, RIVALS), np.uint32)
        return cls(np.zeros(count, np.float32), rivals, np.full((count, RIVALS), -np.inf, np.float32))

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> Self:
        return cls(*map(np.concatenate, zip(cls.certain(0), *parts, strict=True)))

    def flaw(self) -> str | None:
        """What they hold that no probability distribution could, if anything."""
        best = self.rival_logprobs.max(axis=1)
        if np.isnan(self.logprobs).any() or not np.isfinite(best).all():
            return "NaN, or no possible token"
        total = np.logaddexp.reduce(self.rival_logprobs, axis=1)
        is_too_high = (total > _ROUNDING) | (self.logprobs > _ROUNDING)
        if (is_too_high | (best < _LOWEST_BEST_LOGPROB)).any():
            return (
                "numbers that are not logprobs, as vLLM does under --logprobs-mode raw_logits or "
                "processed_logits; start the server without that option"
            )
        unused = -1 - np.arange(RIVALS)  # a distinct id for each place that holds no rival
        rivals = np.sort(np.where(np.isfinite(self.rival_logprobs), self.rivals, unused), axis=1)
        return "one token twice among the likeliest" if (np.diff(rivals, axis=1) == 0).any() else None


class Piece(NamedTuple):
    ids: list[int]
    wanted: int  # how many of its last tokens to predict


class LanguageModel(ABC):
    """Threads may share one."""

    name: str
    context_length: int

    @abstractmethod
    def encode(self, text: str, special_tokens: bool = False) -> list[int]: ...

    @abstractmethod
    def encode_chat(self, prompt: Prompt) -> list[int] | None:
        """The ids that a reply to `prompt` would follow. None where the model has no chat template."""

    @abstractmethod
    def predict(self, pieces: Sequence[Piece]) -> list[Predictions | ModelError]:
        """One piece's failure must not become another's."""

    def read(
        self, texts: Sequence[NDArray[np.uint32]], prompts: Sequence[Prompt | None]
    ) -> list[Predictions | ModelError]:
        """Predictions for every token of each text, or the reason why there are none."""
        openings = {prompt: self._opening(prompt) for prompt in set(prompts)}
        plans = [self._pieces(ids, openings[prompt]) for ids, prompt in zip(texts, prompts, strict=True)]
        answers = iter(self.predict([piece for plan in plans if isinstance(plan, list) for piece in plan]))
        return [
            _whole(len(ids), [next(answers) for _ in plan]) if isinstance(plan, list) else plan
            for ids, plan in zip(texts, plans, strict=True)
        ]

    @cached_property
    def sample_ids(self) -> dict[str, list[int]]:
        """By the texts that tell tokenizers apart. They are kept, so a config's reload asks no server."""
        return {sample: self.encode(sample) for sample in SAMPLES.values()}

    @cached_property
    def _start_tokens(self) -> list[int]:
        """What the tokenizer puts before every text. Some models predict badly without it."""
        first = self.encode("a")[0]
        framed = self.encode("a", special_tokens=True)
        start = framed[: framed.index(first)] if first in framed else []
        return start[: self._piece_length // 4]  # a piece must keep room for the text

    @property
    def _piece_length(self) -> int:
        return min(_PIECE_TOKENS, self.context_length - 1)  # a server generates one token more

    def _opening(self, prompt: Prompt | None) -> list[int] | ModelError:
        """The ids before a text's first token."""
        try:
            start = self._start_tokens
            if prompt is None or not prompt.messages:
                return start
            ids = self.encode_chat(prompt) or [*start, *self.encode(prompt.plain)]
        except Exception as error:  # each tokenizer has errors of its own
            return ModelError(f"the model could not read the prompt: {error}")
        room = self._piece_length // 2
        return ids if len(ids) <= room else [*start, *ids[-room:]]

    def _pieces(self, ids: NDArray[np.uint32], opening: list[int] | ModelError) -> list[Piece] | ModelError:
        if isinstance(opening, ModelError):
            return opening
        pieces = []
        before, done = opening, 0
        while done < len(ids):
            new = ids[done : done + self._piece_length - len(before)].tolist()
            wanted = len(new) if before else len(new) - 1  # nothing predicts a first token
            if wanted:
                pieces.append(Piece([*before, *new], wanted))
            done += len(new)
            before = [*self._start_tokens, *new[-self._piece_length // _OVERLAP_SHARE :]]
        return pieces


def _readable(prompt: str) -> str:
    """Its end, without any half of a character, which JSON can hold and no tokenizer takes."""
    return prompt[-_LONGEST_PROMPT:].encode("utf-16", "surrogatepass").decode("utf-16", "ignore")


def _whole(length: int, parts: list[Predictions | ModelError]) -> Predictions | ModelError:
    good = []
    for part in parts:
        if isinstance(part, ModelError):
            return part
        if flaw := part.flaw():
            return ModelError(f"the model returned {flaw}")
        good.append(part)
    unpredicted = length - sum(len(part.logprobs) for part in good)
    return Predictions.joined([Predictions.certain(unpredicted), *good])
