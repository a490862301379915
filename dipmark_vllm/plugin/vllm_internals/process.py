"""What any of vLLM's processes needs. None of it may stop a vLLM that has no key config."""

import inspect
import logging
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from vllm import envs
from vllm.config import VllmConfig


class SamplerLimits(NamedTuple):
    """How many entries the worker's buffers hold for one request."""

    logit_bias: int
    allowed_token_ids: int
    stop_token_ids: int
    bad_words: int
    bad_word_tokens: int


@cache
def sampler_limits() -> SamplerLimits:
    """Where a newer vLLM has moved one, that of 0.36 stands in."""
    try:
        logit_bias: Any = import_module("vllm.v1.worker.gpu.sample.logit_bias")
    except ImportError:
        logit_bias = None
    return SamplerLimits(
        getattr(logit_bias, "MAX_NUM_LOGIT_BIAS_TOKENS", 1024),
        getattr(logit_bias, "MAX_NUM_ALLOWED_TOKEN_IDS", 1024),
        getattr(logit_bias, "MAX_NUM_STOP_TOKEN_IDS", 128),
        getattr(envs, "VLLM_MAX_NUM_BAD_WORDS", 128),
        getattr(envs, "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS", 1024),
    )


def served_encoder(vllm_config: VllmConfig) -> Callable[[str], list[int]] | None:
    """The tokenizer that vLLM really uses. None for an engine that deals in token ids only."""
    from vllm.tokenizers import cached_tokenizer_from_config

    tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
    return None if tokenizer is None else _encoder_of(tokenizer)


@cache
def _encoder_of(tokenizer: Any) -> Callable[[str], list[int]]:
    return partial(tokenizer.encode, add_special_tokens=False)


def calling_engine_config() -> VllmConfig | None:
    """The config of the engine that is validating a request. The caller must deal with its not being found.

    vLLM gives `validate_params` no config, yet which keys a request may name depends on the model. This is
    needed only where our endpoint plugin, which is given the config, has not seen the request.
    """
    frame = inspect.currentframe()
    while frame is not None:
        config = getattr(frame.f_locals.get("self"), "vllm_config", None)
        if isinstance(config, VllmConfig):
            return config
        frame = frame.f_back
    return None


def hide_notice_of_no_watermark() -> None:
    """vLLM speaks of its own watermark, and would tell the operator that marked requests are not."""
    logging.getLogger("vllm.config.vllm").addFilter(
        lambda record: "the engine has no watermark configuration" not in str(record.msg)
    )


def add_worker_method(name: str, method: Callable[..., Any]) -> None:
    """Let the front end call `method` in every worker, whichever worker class the engine was started with.

    If that cannot be done, a front end that marks gets no answer, and stops with the reason.
    """
    try:
        from vllm.v1.worker.worker_base import WorkerBase
    except ImportError:
        return
    setattr(WorkerBase, name, method)
