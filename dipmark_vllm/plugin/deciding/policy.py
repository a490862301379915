"""Whether a request is marked, and with which key."""

import reprlib
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.config import Floor, Policy
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding.decision import STAMP, Decision, Outcome, Refusal, final_decision
from dipmark_vllm.plugin.deciding.floor import Obstacle, no_choice, raised_settings
from dipmark_vllm.plugin.deciding.limits import check_sampler_limits
from dipmark_vllm.scheme import Watermark

if TYPE_CHECKING:
    from vllm import SamplingParams

KEY_ARGUMENT = "dipmark_key"

_BEAM_SEARCH = Obstacle("beam_search", "beam search")
_REQUIRED = "This server's policy requires a watermark on every reply"
# A continuation's first `window` tokens are unmarked, so at this many windows three quarters are marked.
_SHORTEST_CONTINUATION_WINDOWS = 4


@dataclass(frozen=True)
class Caller:
    tenant: str | None = None
    refusal: Refusal | None = None  # why it may not generate at all
    # These two parse the request's body, so they are asked only where it matters.
    continues_a_reply: Callable[[], bool] = lambda: False
    misplaced_argument: Callable[[], str | None] = lambda: None
    can_be_refused: bool = True


# A request that reached the engine without validation: warm-up, a prebuilt one, or a foreign front end's.
# An exception there would let a client stop the engine.
UNVALIDATED = Caller(can_be_refused=False)


def decide(params: "SamplingParams", keyring: Keyring, caller: Caller = Caller()) -> Decision:
    """The one place where a request is decided, whichever way it came. Raises Refusal."""
    if earlier := final_decision(params):
        return earlier
    if not caller.can_be_refused:
        return _without_refusing(params, keyring)
    _require_admissible(params, caller)
    return _by_policy(params, keyring, caller)


def _by_policy(params: "SamplingParams", keyring: Keyring, caller: Caller) -> Decision:
    named = _named_key(params, keyring, caller.tenant)
    policy = keyring.policy_of(caller.tenant)
    window = _window(keyring, named, caller.tenant)
    is_beam_step = _is_beam_step(params)

    if policy == "required":
        _refuse_stitching(params, window, caller)
    if _is_at_most(params, window) and not is_beam_step:
        return _short(params, keyring)

    asks = params.watermarking is True or (named is not None and params.watermarking is None)
    if is_beam_step:
        return _unmarkable(_BEAM_SEARCH, policy, asks)
    if policy == "required" and params.watermarking is False:
        raise Refusal("opt_out", f"{_REQUIRED}: watermarking=false is refused.")
    if policy == "default-on" and params.watermarking is False:
        return Decision(Outcome.OPTED_OUT, "requested")
    if policy == "default-off" and not asks:
        return Decision(Outcome.OPTED_OUT, "policy")

    floor = keyring.config.floor_of(caller.tenant)
    raised = raised_settings(params, floor)
    if not raised:
        return _drawn(Outcome.MARKED, "requested" if asks else "policy", keyring, named, caller)
    if floor.raise_requests:
        return _drawn(Outcome.MARKED, "raised_to_floor", keyring, named, caller, raised)
    if obstacle := no_choice(params):
        return _unmarkable(obstacle, policy, asks)
    setting = next(iter(raised))
    if policy == "required":
        raise _below_floor(params, setting, floor)
    return _drawn(Outcome.BELOW_FLOOR, setting, keyring, named, caller)


def _without_refusing(params: "SamplingParams", keyring: Keyring) -> Decision:
    """vLLM has overwritten the toggle by now. What would be refused is served as a plain request would be."""
    silent = copy(params)
    silent.watermarking = None
    with suppress(Refusal):
        return _by_policy(silent, keyring, Caller())

    silent.extra_args = None
    lenient = keyring.config.model_copy(update={"policy": "always", "short_requests": "serve"})
    try:
        return _by_policy(silent, replace(keyring, config=lenient), Caller())
    except Refusal as refusal:  # no shared key is active, and a tenant's would accuse that tenant
        return Decision(Outcome.UNMARKABLE, refusal.reason)


def _require_admissible(params: "SamplingParams", caller: Caller) -> None:
    if (refusal := caller.refusal) is not None:
        raise Refusal(refusal.reason, str(refusal), refusal.status)  # a shared one would pile up tracebacks
    if name := caller.misplaced_argument():
        raise Refusal(
            "misplaced_argument",
            f'{name:.40} has no effect at the top of the request. Name a key as "vllm_xargs": '
            f'{{"{KEY_ARGUMENT}": ID}}, and turn the mark on or off with "watermarking".',
        )
    check_sampler_limits(params)


def _is_scoring(params: "SamplingParams") -> bool:
    wants_logprobs = params.prompt_logprobs is not None or bool(params.logprob_token_ids)
    return params.max_tokens == 1 and wants_logprobs


def _is_beam_step(params: "SamplingParams") -> bool:
    """vLLM's beam search asks for one opted-out token at a time, with logprobs and without text."""
    wants_logprobs = bool(params.logprobs or params.logprob_token_ids)
    return (
        params.max_tokens == 1 and params.watermarking is False and wants_logprobs and not params.detokenize
    )


def _is_at_most(params: "SamplingParams", tokens: int) -> bool:
    return params.max_tokens is not None and params.max_tokens <= tokens


def _refuse_stitching(params: "SamplingParams", window: int, caller: Caller) -> None:
    shortest = _SHORTEST_CONTINUATION_WINDOWS * window
    if _is_at_most(params, shortest - 1) and caller.continues_a_reply():
        raise Refusal(
            "short_continuation",
            f"{_REQUIRED}: a continuation of an assistant's message is too short to mark under "
            f"{shortest} tokens.",
        )


def _short(params: "SamplingParams", keyring: Keyring) -> Decision:
    if keyring.config.short_requests == "refuse":
        raise Refusal("short", "This server refuses requests that are too short to mark. Raise max_tokens.")
    return (
        Decision(Outcome.SCORING, "scoring") if _is_scoring(params) else Decision(Outcome.UNMARKABLE, "short")
    )


def _unmarkable(obstacle: Obstacle, policy: Policy, asks: bool) -> Decision:
    cause = f"{obstacle.setting} leaves no choice of tokens to mark."
    if policy == "required":
        raise Refusal(obstacle.reason, f"{_REQUIRED}: {cause}")
    if asks:
        raise Refusal(obstacle.reason, f"The request asks for a watermark, but {cause}")
    return Decision(Outcome.UNMARKABLE, obstacle.reason)


def _below_floor(params: "SamplingParams", setting: str, floor: Floor) -> Refusal:
    bound = f"{'at most' if setting == 'min_p' else 'at least'} {getattr(floor, setting):g}"
    cause = f"{setting}={getattr(params, setting):g} leaves too little choice to mark; it must be {bound}."
    return Refusal("below_floor", f"{_REQUIRED}: {cause}")


def _drawn(
    outcome: Outcome,
    reason: str,
    keyring: Keyring,
    named: str | None,
    caller: Caller,
    raised: dict[str, float] | None = None,
) -> Decision:
    try:
        key_id = keyring.choose(named, caller.tenant)
    except ConfigError as error:
        raise Refusal("no_key", f"The reply cannot be marked. {error}", 503) from None
    return Decision(outcome, reason, key_id, keyring.keys[key_id].draw_fingerprint, raised or {})


def _window(keyring: Keyring, named: str | None, tenant: str | None) -> int:
    try:
        return keyring.keys[keyring.choose(named, tenant)].window
    except ConfigError:
        return Watermark.window  # requests that need no key are still served


def _named_key(params: "SamplingParams", keyring: Keyring, tenant: str | None) -> str | None:
    arguments = params.extra_args or {}
    for name in arguments:
        if str(name).startswith("dipmark") and name not in (KEY_ARGUMENT, STAMP):
            raise Refusal(
                "unknown_argument",
                f"vllm_xargs has no field {reprlib.repr(name)}. Name a key with {KEY_ARGUMENT}, "
                "and turn the mark on or off with the request's own field, watermarking.",
            )
    if KEY_ARGUMENT not in arguments:
        return None
    try:
        return keyring.choose(arguments[KEY_ARGUMENT] or "", tenant)
    except ConfigError as error:
        raise Refusal("unknown_key", f"{KEY_ARGUMENT} {error}") from None
