"""Every part of vLLM that the plugin uses beyond its interface. A new vLLM is checked against this file.

The names in `_PLACES` are imported when they are first used, because the API process needs few of them.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

from dipmark_vllm.errors import DipmarkError

_SAMPLE = "vllm.v1.worker.gpu.sample"
_DRAFTING = "vllm.v1.worker.gpu.spec_decode"
_PLACES = {
    "Worker": "vllm.v1.worker.gpu_worker",
    "WorkerBase": "vllm.v1.worker.worker_base",
    "RequestState": "vllm.v1.worker.gpu.states",
    "StagedWriteTensor": "vllm.v1.worker.gpu.buffer_utils",
    "Sampler": f"{_SAMPLE}.sampler",
    "MAX_NUM_ALLOWED_TOKEN_IDS": f"{_SAMPLE}.logit_bias",
    "MAX_NUM_LOGIT_BIAS_TOKENS": f"{_SAMPLE}.logit_bias",
    "MAX_NUM_STOP_TOKEN_IDS": f"{_SAMPLE}.logit_bias",
    "AutoRegressiveSpeculator": f"{_DRAFTING}.autoregressive.speculator",
    "MultiModuleMTPSpeculator": f"{_DRAFTING}.multi_module_mtp.speculator",
    "async_tensor_h2d": "vllm.utils.torch_utils",
    "cached_tokenizer_from_config": "vllm.tokenizers",
    "get_pp_group": "vllm.distributed",
    "get_tp_group": "vllm.distributed",
}

# What `MarkingSampler` was written for.
_SAMPLE_PARAMETERS = (
    "self logits expanded_idx_mapping idx_mapping idx_mapping_np pos input_ids expanded_local_pos "
    "seq_lens_upper_bound_np return_logprobs"
)
_SAMPLER_MEMBERS = ("needs_logits_processing", "may_mask_logits", "apply_sampling_params", "_sample_random")

_GENERATING_ROUTES = {
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/inference/v1/generate",
    "/cohere/v2/chat",
    "/invocations",
}
# These use the model, and neither change the server nor reach another client's requests.
_OTHER_CLIENT_ROUTES = {
    "/v1/models",
    "/v1/messages/count_tokens",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/realtime",
    "/v1/decisions",
    "/v1/systemone",
    "/generative_scoring",
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/v1/chat/completions/render",
    "/v1/completions/render",
    "/v1/messages/render",
    "/v1/responses/render",
    "/v1/chat/completions/derender",
    "/v1/completions/derender",
    "/inference/v1/render_fingerprint",
}
_STORED_RESPONSE_ROUTE = re.compile(r"\A/v1/responses/[^/]+(/cancel)?\Z")
# vLLM asks no API key for these, and probes and scrapers rely on that.
_PUBLIC_ROUTES = {
    "/health",
    "/health_generate",
    "/ping",
    "/load",
    "/version",
    "/metrics",
    "/metrics/",
    "/tokenize",
    "/detokenize",
    "/tokenizer_info",
    "/docs",
    "/openapi.json",
}
_RESPONSE_STORES = {"response_store", "msg_store", "event_store", "background_tasks"}


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(_PLACES[name]), name)
    return globals()[name]


def is_generating_route(path: str) -> bool:
    return path in _GENERATING_ROUTES


def is_client_route(path: str) -> bool:
    is_listed = path in _GENERATING_ROUTES or path in _OTHER_CLIENT_ROUTES
    return is_listed or _STORED_RESPONSE_ROUTE.match(path) is not None


def is_public_route(path: str) -> bool:
    return path in _PUBLIC_ROUTES


def replace_response_stores(state: Any, new_store: Callable[[], Any]) -> None:
    """Have the Responses API keep everything that it stores by id in a `new_store()`."""
    serving = getattr(state, "openai_serving_responses", None)
    if serving is None or not serving.enable_store:
        return
    stores = {name for name in vars(serving) if name.endswith(("_store", "_tasks"))} - {"enable_store"}
    if stores != _RESPONSE_STORES:
        raise DipmarkError(
            "This vLLM stores responses in a way that DiPmark cannot keep apart by tenant. "
            "Unset VLLM_ENABLE_RESPONSES_API_STORE, or use vLLM 0.36."
        )
    for name in stores:
        setattr(serving, name, new_store())


def is_known_sampler(sampler: Any) -> bool:
    base = __getattr__("Sampler")
    has_parameters = " ".join(inspect.signature(base.sample).parameters) == _SAMPLE_PARAMETERS
    return (
        type(sampler) is base and has_parameters and all(hasattr(sampler, name) for name in _SAMPLER_MEMBERS)
    )


def sample_unprocessed(sampler: Any, logits: Any, row_slots: Any, slots_on_host: Any, positions: Any) -> Any:
    """vLLM's own draw from raw logits, as for a batch in which no request has a setting."""
    return sampler._sample_random(logits, row_slots, slots_on_host, positions, None, None, False)[0]


def replace_sampler(model_runner: Any, sampler: Any) -> None:
    model_runner.sampler = sampler
    if model_runner.rejection_sampler is not None:
        model_runner.rejection_sampler.sampler = sampler


def wrap_drafting(speculator: Any, choose: Callable[[Any, Any, Any, Any], Any]) -> None:
    """Have `choose(logits, slots, step, vLLM's drafts)` pick each step's draft tokens."""
    compute_logits, sample_draft = speculator.compute_draft_logits, speculator.sample_draft
    computed: list[Any] = []  # `sample_draft` keeps its logits to itself

    def computing(*arguments: Any, **options: Any) -> Any:
        computed[:] = [compute_logits(*arguments, **options)]
        return computed[0]

    def sampling(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        drafts = sample_draft(*arguments, **options)
        return choose(computed.pop(), given["idx_mapping"], given["draft_step"], drafts)

    signature = inspect.signature(sample_draft)
    speculator.compute_draft_logits, speculator.sample_draft = computing, sampling


def add_worker_method(name: str, method: Callable[..., Any]) -> None:
    """Let `ask_every_worker` reach `method`, whichever worker class the engine was started with."""
    setattr(__getattr__("WorkerBase"), name, method)


async def ask_every_worker(engine_client: Any, method: str) -> Sequence[Any]:
    """The answer of every rank of every replica. vLLM's `collective_rpc` returns the first replica's only."""
    by_engine = await engine_client.engine_core.call_utility_all_async(
        "collective_rpc", method, None, (), None
    )
    return [answer for answers in by_engine for answer in answers]


def calling_engine_config() -> Any:
    """The config of the engine that is validating a request, or None.

    vLLM gives `validate_params` no config, yet which keys a request may name depends on the model. This is
    needed only where our endpoint plugin, which is given the config, has not seen the request.
    """
    from vllm.config import VllmConfig

    frame = inspect.currentframe()
    while frame is not None:
        config = getattr(frame.f_locals.get("self"), "vllm_config", None)
        if isinstance(config, VllmConfig):
            return config
        frame = frame.f_back
    return None
