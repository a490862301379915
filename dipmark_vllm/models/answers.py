"""The shapes of what vLLM answers about a prompt. A model's server is believed only within them."""

from typing import Annotated

from pydantic import BaseModel, Field

_LARGEST = 1e30  # within float32; vLLM writes minus infinity as -9999

TokenId = Annotated[int, Field(ge=0, lt=1 << 32)]
TokenIds = Annotated[list[TokenId], Field(min_length=1)]


class Tokenized(BaseModel):
    tokens: TokenIds


class Echo(BaseModel):
    prompt_token_ids: TokenIds


class EchoedCompletion(BaseModel):
    choices: list[Echo] = Field(min_length=1)


class _Logprob(BaseModel):
    logprob: float = Field(ge=-_LARGEST, le=_LARGEST, allow_inf_nan=False)


class _ScoredPrompt(BaseModel):
    prompt_logprobs: list[dict[TokenId, _Logprob] | None]  # nothing predicts the first token


class ScoredCompletion(BaseModel):
    choices: list[_ScoredPrompt] = Field(min_length=1)

    @property
    def steps(self) -> list[dict[int, float]]:
        return [
            {token: entry.logprob for token, entry in (step or {}).items()}
            for step in self.choices[0].prompt_logprobs
        ]
