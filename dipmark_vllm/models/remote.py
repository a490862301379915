"""A model that a running vLLM serves, asked for the logprobs of a prompt."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from dipmark_vllm.connection import Connection, ServerError
from dipmark_vllm.models.base import RIVALS, LanguageModel, ModelError, Piece, Predictions, Prompt

_TIMEOUT_SECONDS = 300
_REQUESTS_AT_ONCE = 16
# A request for one token and its prompt's logprobs is served under every policy, as `scoring`.
_SCORING = {"max_tokens": 1, "temperature": 0}


class RemoteModel(LanguageModel):
    """Its API key goes in VLLM_API_KEY."""

    def __init__(self, url: str, served_name: str | None = None, timeout: float = _TIMEOUT_SECONDS) -> None:
        self._arguments = url, served_name, timeout
        self._server = Connection(url, timeout=timeout)
        card = self._server.model_card(served_name)
        self.name = card["id"]
        self.context_length = card.get("max_model_len") or 2048

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteModel, self._arguments

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return self._prompt_ids("/v1/completions", prompt=text, add_special_tokens=special_tokens)

    def encode_chat(self, prompt: Prompt) -> list[int] | None:
        try:
            return self._prompt_ids("/v1/chat/completions", messages=prompt.messages)
        except ServerError as error:
            if error.status == 400:  # it has no chat template
                return None
            raise

    def predict(self, pieces: Sequence[Piece]) -> list[Predictions | ModelError]:
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return list(pool.map(self._predict_one, pieces))

    def _predict_one(self, piece: Piece) -> Predictions | ModelError:
        try:
            answer = self._ask("/v1/completions", prompt=piece.ids, prompt_logprobs=RIVALS)
            steps = answer["choices"][0]["prompt_logprobs"][-piece.wanted :]
            logprobs = [{int(token): entry["logprob"] for token, entry in step.items()} for step in steps]
            return from_logprobs(piece, logprobs)
        except ServerError as error:
            return ModelError(f"the model could not read it: {error}")
        except (LookupError, TypeError, ValueError, AttributeError):
            return ModelError(f"{self._server.url} did not return prompt_logprobs, as vLLM does")

    def _prompt_ids(self, generating_path: str, **fields: Any) -> list[int]:
        with suppress(ServerError, KeyError):
            return self._server.request("/tokenize", json={"model": self.name, **fields})["tokens"]
        # A server often exposes /v1 alone, where the ids cost a pass of the model.
        cut = {"truncate_prompt_tokens": self.context_length // 2, "truncation_side": "left"}
        answer = self._ask(generating_path, return_token_ids=True, prompt_logprobs=0, **cut, **fields)
        ids = answer.get("prompt_token_ids") or (answer.get("choices") or [{}])[0].get("prompt_token_ids")
        if not ids:
            raise ServerError(f"{self._server.url}{generating_path} did not return token ids, as vLLM does.")
        return ids

    def _ask(self, path: str, **fields: Any) -> dict[str, Any]:
        return self._server.request(path, json={"model": self.name, **_SCORING, **fields})


def from_logprobs(piece: Piece, steps: Sequence[Mapping[int, float]]) -> Predictions:
    """`steps` are vLLM's: for each wanted token, its own logprob and those of the likeliest."""
    predictions = Predictions.certain(piece.wanted)
    for row, (token, step) in enumerate(zip(piece.ids[-piece.wanted :], steps, strict=True)):
        likeliest = sorted(step, key=step.__getitem__, reverse=True)[:RIVALS]
        predictions.logprobs[row] = float(step[token])
        predictions.rivals[row, : len(likeliest)] = likeliest
        predictions.rival_logprobs[row, : len(likeliest)] = [float(step[rival]) for rival in likeliest]
    return predictions
