"""vLLM's API process: its engine client, its middleware and its stored responses."""

import os
from argparse import Namespace
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI
from starlette.datastructures import State
from starlette.types import ASGIApp
from vllm import RequestOutput, SamplingParams
from vllm.config import VllmConfig

from dipmark_vllm.connection import VLLM_KEY_VARIABLE
from dipmark_vllm.plugin.vllm_internals import VllmChanged, require_members, require_parameters

Outputs = AsyncGenerator[RequestOutput, None]
Generate = Callable[..., Outputs]  # takes a prompt, its params, its id, and options by name
AddRequest = Callable[..., Awaitable[Any]]  # takes the id first; `generate` calls it to validate and enqueue

_RESPONSE_STORES = {"response_store", "msg_store", "event_store", "background_tasks"}


class EngineClient:
    """vLLM's client of its engines, through which every route generates."""

    def __init__(self, client: Any) -> None:
        require_members(client, "vllm_config", "generate", "add_request", "engine_core", "renderer")
        self._client = client
        self.config: VllmConfig = client.vllm_config

    def intercept(self, generate: Generate, add_request: AddRequest) -> tuple[Generate, AddRequest]:
        """Put these in place of the client's own two methods, which are returned."""
        client = self._client
        require_parameters(client.generate, "prompt sampling_params request_id", may_have_more=True)
        require_parameters(client.add_request, "request_id", may_have_more=True)
        originals = client.generate, client.add_request
        client.generate, client.add_request = generate, add_request
        return originals

    def run(self, token_ids: list[int], params: SamplingParams, request_id: str) -> Outputs:
        return self._client.generate({"type": "token", "prompt_token_ids": token_ids}, params, request_id)

    def served_tokenizer(self) -> Any:
        return self._client.renderer.get_tokenizer()

    def decoder(self) -> Callable[[Sequence[int]], str]:
        """Any thread may call it, because vLLM's tokenizer lends each call a copy of its own."""
        tokenizer = self.served_tokenizer()
        return lambda token_ids: tokenizer.decode(list(token_ids), skip_special_tokens=True)

    async def ask_every_worker(self, method: str) -> Sequence[Any]:
        """The answer of every rank of every replica. `collective_rpc` returns the first replica's only."""
        call_every_engine = self._client.engine_core.call_utility_all_async
        by_engine = await call_every_engine("collective_rpc", method, None, (), None)
        return [answer for answers in by_engine for answer in answers]


def adapter_in(options: dict[str, Any]) -> str | None:
    """The name of the LoRA adapter that the options of `generate` ask for."""
    request = options.get("lora_request")
    return request.lora_name if request else None


def operator_keys(args: Namespace) -> list[str]:
    """The API keys that vLLM's own middleware accepts."""
    return [key for key in args.api_key or [os.environ.get(VLLM_KEY_VARIABLE)] if key]


def listening_host(args: Namespace) -> str:
    return args.host or ""


def wrap_app(app: FastAPI, outer: Callable[[ASGIApp], ASGIApp]) -> None:
    """Put a middleware outside all of vLLM's, which it has added by the time that `init_state` runs."""
    require_members(app, "middleware_stack", "build_middleware_stack")
    app.middleware_stack = outer(app.middleware_stack or app.build_middleware_stack())


def wrap_beam_searches(state: State, around: Generate) -> None:
    """Each route's beam search goes to `around`, which gets vLLM's own as its first argument."""
    for serving in (state[name] for name in state):
        if hasattr(serving, "beam_search"):
            require_parameters(serving.beam_search, "prompt request_id", may_have_more=True)
            serving.beam_search = partial(around, serving.beam_search)


def replace_response_stores(state: State, new_store: Callable[[], Any]) -> None:
    """Have the Responses API keep everything that it stores by id in a `new_store()`."""
    from vllm import envs

    if not getattr(envs, "VLLM_ENABLE_RESPONSES_API_STORE", True):
        return
    require_members(state, "openai_serving_responses")
    serving = state.openai_serving_responses
    if serving is None:  # the model does not generate text
        return
    stores = {name for name in vars(serving) if name.endswith(("_store", "_tasks"))} - {"enable_store"}
    if stores != _RESPONSE_STORES:
        raise VllmChanged("it stores responses in a way that cannot be kept apart by tenant")
    for name in stores:
        setattr(serving, name, new_store())
