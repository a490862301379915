"""The served model, as the language model of the detector on the same server."""

import asyncio
import threading
import uuid
from collections.abc import Sequence
from typing import Any

from vllm import SamplingParams

from dipmark_vllm.models.base import RIVALS, LanguageModel, ModelError, Piece, Predictions, Prompt
from dipmark_vllm.models.remote import from_logprobs
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome, stamp
from dipmark_vllm.plugin.vllm_internals.server import EngineClient

_TIMEOUT_SECONDS = 300
_REQUESTS_AT_ONCE = 8  # so that a long document leaves room for the server's clients


def can_read(engine: EngineClient) -> bool:
    config = engine.config
    model = config.model_config
    gives_logprobs = model.max_logprobs == -1 or model.max_logprobs >= RIVALS
    is_exact = model.logprobs_mode == "raw_logprobs" and not config.cache_config.kv_sharing_fast_prefill
    reads_text = model.runner_type == "generate" and not (
        model.skip_tokenizer_init or model.is_encoder_decoder
    )
    return gives_logprobs and is_exact and reads_text


class EngineModel(LanguageModel):
    """Make it on the server's event loop, and use it from other threads."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._turns = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._tokenizer = engine.served_tokenizer()
        self._tokenizer_lock = threading.Lock()
        settings = engine.config.model_config
        self.name = settings.served_model_name
        self.context_length = settings.max_model_len

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        with self._tokenizer_lock:
            return self._tokenizer.encode(text, add_special_tokens=special_tokens)

    def encode_chat(self, prompt: Prompt) -> list[int] | None:
        try:
            with self._tokenizer_lock:
                text = self._tokenizer.apply_chat_template(
                    prompt.messages, add_generation_prompt=True, tokenize=False
                )
        except Exception:  # it has no template, or one that refuses these turns
            return None
        return self.encode(text) if isinstance(text, str) else list(text)

    def predict(self, pieces: Sequence[Piece]) -> list[Predictions | ModelError]:
        futures = [asyncio.run_coroutine_threadsafe(self._logprobs(piece), self._loop) for piece in pieces]
        answers: list[Predictions | ModelError] = []
        for piece in pieces:
            try:
                steps = futures.pop(0).result()[-piece.wanted :]
                answers.append(
                    from_logprobs(
                        piece, [{token: at.logprob for token, at in step.items()} for step in steps]
                    )
                )
            except Exception as error:
                answers.append(ModelError(f"the model {self.name} failed: {error!r}"))
        return answers

    async def _logprobs(self, piece: Piece) -> Any:
        params = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=RIVALS, detokenize=False)
        stamp(params, Decision(Outcome.SCORING, "detector", is_final=True))
        request_id = f"detect-{uuid.uuid4().hex}"
        async with self._turns, asyncio.timeout(_TIMEOUT_SECONDS):
            outputs = [each async for each in self._engine.run(piece.ids, params, request_id)]
        return outputs[-1].prompt_logprobs
