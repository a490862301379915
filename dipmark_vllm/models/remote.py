"""A model that a running vLLM serves, asked for the logprobs of a prompt."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from dipmark_vllm.connection import AnswerError, Connection, ServerError, Shape
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models.answers import Echo, EchoedCompletion, ScoredCompletion, Tokenized
from dipmark_vllm.models.base import RIVALS, LanguageModel, ModelError, Piece, Predictions, Prompt

_TIMEOUT_SECONDS = 300
_REQUESTS_AT_ONCE = 16
# A request for one token and its prompt's logprobs is served under every policy, as `scoring`.
_SCORING = {"max_tokens": 1, "temperature": 0}
_PROBE = "Once upon a time, a keeper lit the lamp at 7 every night. One, two, three, four, five, six."


class RemoteModel(LanguageModel):
    """Its API key goes in VLLM_API_KEY."""

    def __init__(self, url: str, served_name: str | None = None, timeout: float = _TIMEOUT_SECONDS) -> None:
        self._arguments = url, served_name, timeout
        self._server = Connection(url, timeout=timeout)
        card = self._server.model_card(served_name)
        self.name = card["id"]
        self.context_length = card.get("max_model_len") or 2048
        self._probe()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteModel, self._arguments

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        fields = {"prompt": text, "add_special_tokens": special_tokens}
        if ids := self._tokenize(fields):
            return ids
        return self._echo(EchoedCompletion, "/v1/completions", fields).choices[0].prompt_token_ids

    def encode_chat(self, prompt: Prompt) -> list[int] | None:
        fields = {"messages": prompt.messages}
        try:
            return self._tokenize(fields) or self._echo(Echo, "/v1/chat/completions", fields).prompt_token_ids
        except ServerError as error:
            if error.status == 400:  # it has no chat template
                return None
            raise

    def predict(self, pieces: Sequence[Piece]) -> list[Predictions | ModelError]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(self._predict_one, pieces))

    def _probe(self) -> None:
        """Refuse at once a server that would fail every text."""
        try:
            ids = self.encode(_PROBE)[: self._piece_length]
            flaw = self._score(Piece(ids, max(len(ids) - 1, 1))).flaw()
        except AnswerError as error:
            raise DipmarkError(
                f"{error} The detector needs a prompt's token ids and logprobs, which other servers, such as "
                "llama.cpp, do not give. Serve the model with vLLM, or pass --with-model its name or folder."
            ) from None
        if flaw:
            raise DipmarkError(f"The model at {self._server.url} returned {flaw}.")

    def _predict_one(self, piece: Piece) -> Predictions | ModelError:
        try:
            return self._score(piece)
        except ServerError as error:
            return ModelError(f"the model could not read it: {error}")

    def _score(self, piece: Piece) -> Predictions:
        answer = self._ask(ScoredCompletion, "/v1/completions", prompt=piece.ids, prompt_logprobs=RIVALS)
        try:
            return from_logprobs(piece, answer.steps[-piece.wanted :])
        except (KeyError, ValueError):
            raise AnswerError(f"{self._server.url} gave no logprob for some of the tokens.") from None

    def _tokenize(self, fields: dict[str, Any]) -> list[int] | None:
        with suppress(ServerError):
            return self._server.request_as(Tokenized, "/tokenize", json={"model": self.name, **fields}).tokens
        return None

    def _echo(self, shape: type[Shape], path: str, fields: dict[str, Any]) -> Shape:
        """A server often exposes /v1 alone, where a prompt's ids cost a pass of the model."""
        cut = {"truncate_prompt_tokens": self.context_length // 2, "truncation_side": "left"}
        return self._ask(shape, path, return_token_ids=True, prompt_logprobs=0, **cut, **fields)

    def _ask(self, shape: type[Shape], path: str, **fields: Any) -> Shape:
        return self._server.request_as(shape, path, json={"model": self.name, **_SCORING, **fields})


def from_logprobs(piece: Piece, steps: Sequence[Mapping[int, float]]) -> Predictions:
    """`steps` are vLLM's: for each wanted token, its own logprob and those of the likeliest."""
    predictions = Predictions.certain(piece.wanted)
    for row, (token, step) in enumerate(zip(piece.ids[-piece.wanted :], steps, strict=True)):
        likeliest = sorted(step, key=step.__getitem__, reverse=True)[:RIVALS]
        predictions.logprobs[row] = float(step[token])
        predictions.rivals[row, : len(likeliest)] = likeliest
        predictions.rival_logprobs[row, : len(likeliest)] = [float(step[rival]) for rival in likeliest]
    return predictions
