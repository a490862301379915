"""Whether a request is marked, and with which key.

vLLM overwrites `watermarking` before a worker sees the request, so the API process decides and stamps
its decision into `extra_args`.
"""

import reprlib
from enum import StrEnum
from typing import TYPE_CHECKING

from dipmark_vllm.keys.config import CONFIG_VARIABLE
from dipmark_vllm.plugin.served import ServedKeys

if TYPE_CHECKING:
    from vllm import SamplingParams

KEY_ARGUMENT = "dipmark_key"
STAMP = "dipmark_outcome"


class Outcome(StrEnum):
    MARKED = "marked"
    OPTED_OUT = "opted_out"
    UNMARKABLE = "unmarkable"


def stamp(params: "SamplingParams", outcome: Outcome) -> None:
    # A new dict: the old one may be the caller's, or shared with a shallow clone.
    params.extra_args = {**(params.extra_args or {}), STAMP: outcome.value}


def decide(params: "SamplingParams", served: ServedKeys) -> Outcome:
    """Raises ValueError, which vLLM answers with a 400, where the request must be refused."""
    named = _named_key(params, served)
    is_beam_step = params.max_tokens == 1 and params.watermarking is False and _scores_only(params)
    is_short = (
        params.max_tokens is not None and params.max_tokens <= served.keys[named or served.active].window
    )
    if is_short and not is_beam_step:
        return Outcome.UNMARKABLE

    obstacle = "beam search" if is_beam_step else _obstacle(params)
    asks = params.watermarking is True or (named is not None and params.watermarking is None)
    if served.policy == "required" and (obstacle or params.watermarking is False):
        cause = (
            f"{obstacle} leaves no choice of tokens to mark" if obstacle else "watermarking=false is refused"
        )
        raise ValueError(f"This server's policy requires a watermark on every reply: {cause}.")
    if obstacle and asks:
        raise ValueError(
            f"The request asks for a watermark, but {obstacle} leaves no choice of tokens to mark."
        )
    if is_beam_step:
        return Outcome.UNMARKABLE
    if served.policy == "default-off":
        is_wanted = asks
    else:
        is_wanted = served.policy != "default-on" or params.watermarking is not False
    if not is_wanted:
        return Outcome.OPTED_OUT
    return Outcome.UNMARKABLE if obstacle else Outcome.MARKED


def refuse_without_config(params: "SamplingParams", has_other_watermark: bool) -> None:
    if KEY_ARGUMENT in (params.extra_args or {}) or (params.watermarking is True and not has_other_watermark):
        raise ValueError(
            f"The request asks for a watermark, but the server was started without {CONFIG_VARIABLE}."
        )


def outcome_of(params: "SamplingParams", served: ServedKeys) -> Outcome:
    """The stamped outcome. Warm-up and prebuilt engine requests have none, and get the policy's default."""
    stamped = (params.extra_args or {}).get(STAMP)
    if stamped in (Outcome.OPTED_OUT, Outcome.UNMARKABLE):
        return Outcome(stamped)
    if stamped != Outcome.MARKED and served.policy == "default-off":
        return Outcome.OPTED_OUT
    return Outcome.UNMARKABLE if _obstacle(params) else Outcome.MARKED


def key_id_of(params: "SamplingParams", served: ServedKeys) -> str:
    named = (params.extra_args or {}).get(KEY_ARGUMENT)
    return named if isinstance(named, str) and named in served.keys else served.active


def _named_key(params: "SamplingParams", served: ServedKeys) -> str | None:
    arguments = params.extra_args or {}
    for name in arguments:
        if str(name).startswith("dipmark") and name not in (KEY_ARGUMENT, STAMP):
            raise ValueError(
                f"vllm_xargs has no field {reprlib.repr(name)}. Name a key with {KEY_ARGUMENT}, "
                "and turn the mark on or off with the request's own field, watermarking."
            )
    named = arguments.get(KEY_ARGUMENT)
    if KEY_ARGUMENT in arguments and not (isinstance(named, str) and named in served.keys):
        raise ValueError(
            f"{KEY_ARGUMENT} {reprlib.repr(named)} is not the id of a key that this server marks with: "
            "it is unknown, retired, or made for another tokenizer."
        )
    return named


def _scores_only(params: "SamplingParams") -> bool:
    return bool(params.logprobs) and not params.detokenize


def _obstacle(params: "SamplingParams") -> str | None:
    if params.sampling_type.name == "GREEDY":
        return "temperature=0"
    if params.top_k == 1:
        return "top_k=1"
    return "min_p=1" if params.min_p >= 1 else None
