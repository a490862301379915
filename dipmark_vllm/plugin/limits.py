"""Limits that vLLM's sampler checks too late: in the worker, where an exception stops the server."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from vllm import envs

from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.decision import Refusal

if TYPE_CHECKING:
    from vllm import SamplingParams

_MODEL_STOP_TOKENS = 16  # room for the model's own end tokens, which vLLM adds after validation


def check_sampler_limits(params: "SamplingParams") -> None:
    """vLLM's own validation covers the number of logprob token ids, and bad words as text."""
    if params.logit_bias:
        _check(params.logit_bias, "logit_bias", vllm_internals.MAX_NUM_LOGIT_BIAS_TOKENS)
    if params.allowed_token_ids:
        _check(params.allowed_token_ids, "allowed_token_ids", vllm_internals.MAX_NUM_ALLOWED_TOKEN_IDS)
    if params.min_tokens and params.all_stop_token_ids:
        limit = vllm_internals.MAX_NUM_STOP_TOKEN_IDS - _MODEL_STOP_TOKENS
        _check(params.all_stop_token_ids, "With min_tokens, stop_token_ids", limit)
    if words := params.bad_words_token_ids:  # only a request that brings whole params has them this early
        _check(words, "bad_words", envs.VLLM_MAX_NUM_BAD_WORDS)
        _check(
            [token for word in words for token in word],
            "In tokens, bad_words",
            envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS,
        )


def _check(entries: Collection[object], name: str, limit: int) -> None:
    if len(entries) > limit:
        raise Refusal(
            "sampler_limit", f"{name} may have {limit:,} entries at most, and it has {len(entries):,}."
        )
