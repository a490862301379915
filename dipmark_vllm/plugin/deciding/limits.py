"""Limits that vLLM checks too late, or not at all: in the worker, where an exception stops the server.

The OpenAI routes bound some of these fields. Other routes, and `vllm.LLM`, take them as they come.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from dipmark_vllm.plugin.deciding.decision import Refusal
from dipmark_vllm.plugin.vllm_internals.process import sampler_limits

if TYPE_CHECKING:
    from vllm import SamplingParams

_MODEL_STOP_TOKENS = 16  # room for the model's own end tokens, which vLLM adds after validation
_MOST_TOKENS = 2**30  # counts are stored in 32 bits, some with the prompt's length added
_LARGEST_FACTOR = 1e9  # a logit that is scaled or shifted by this much still fits a float32
_RANGES = {
    "top_k": (-1, 2**63 - 1),
    "max_tokens": (1, _MOST_TOKENS),
    "min_tokens": (0, _MOST_TOKENS),
    "prompt_logprob_start": (0, _MOST_TOKENS),
    "thinking_token_budget": (0, 2**63 - 1),
    "repetition_penalty": (1 / _LARGEST_FACTOR, _LARGEST_FACTOR),
    "top_p": (float(np.finfo(np.float32).tiny), 1),
}


def check_sampler_limits(params: "SamplingParams") -> None:
    """vLLM's own validation covers the other numbers, token ids, and bad words as text."""
    _check_numbers(params)
    _check_lengths(params)


def _check_numbers(params: "SamplingParams") -> None:
    for name, (lowest, highest) in _RANGES.items():
        _check_range(getattr(params, name), name, lowest, highest)
    _check_range(params.seed, "seed", -(2**63), 2**63 - params.n)  # each further reply takes the next seed
    for bias in (params.logit_bias or {}).values():
        if bias != -np.inf:  # which forbids the token
            _check_range(bias, "A logit_bias", -_LARGEST_FACTOR, _LARGEST_FACTOR)


def _check_lengths(params: "SamplingParams") -> None:
    limits = sampler_limits()
    if params.logit_bias:
        _check_length(params.logit_bias, "logit_bias", limits.logit_bias)
    if params.allowed_token_ids:
        _check_length(params.allowed_token_ids, "allowed_token_ids", limits.allowed_token_ids)
    if params.min_tokens and params.all_stop_token_ids:
        limit = limits.stop_token_ids - _MODEL_STOP_TOKENS
        _check_length(params.all_stop_token_ids, "With min_tokens, stop_token_ids", limit)
    if words := params.bad_words_token_ids:  # only a request that brings whole params has them this early
        tokens = [token for word in words for token in word]
        _check_length(words, "bad_words", limits.bad_words)
        _check_length(tokens, "In tokens, bad_words", limits.bad_word_tokens)


def _check_range(value: float | None, name: str, lowest: float, highest: float) -> None:
    if value is not None and not lowest <= value <= highest:
        raise Refusal("sampler_limit", f"{name} must be from {lowest} to {highest}.")


def _check_length(entries: Collection[object], name: str, limit: int) -> None:
    if len(entries) > limit:
        raise Refusal(
            "sampler_limit", f"{name} may have {limit:,} entries at most, and it has {len(entries):,}."
        )
