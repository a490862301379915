"""Deciding a request as vLLM validates it, where our endpoint plugin has not done so already."""

from vllm import SamplingParams
from vllm.config import VllmConfig

from dipmark_vllm.keys.config import CONFIG_VARIABLE
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import STAMP, Refusal, final_decision, stamp
from dipmark_vllm.plugin.deciding.keys import first_keyring
from dipmark_vllm.plugin.deciding.limits import check_sampler_limits
from dipmark_vllm.plugin.log import logger
from dipmark_vllm.plugin.variables import is_configured
from dipmark_vllm.plugin.vllm_internals.process import calling_engine_config

_NOBODY_TELLS = Refusal(
    "unknown_tenant",
    "The key config has tenants, and nothing here tells who is asking. Serve it over HTTP with "
    "`dipmark serve`, or with VLLM_PLUGINS=dipmark.",
)


def validate(params: SamplingParams) -> None:
    """Stamps `params`, or raises Refusal."""
    if final_decision(params) is not None:
        return
    engine = calling_engine_config()
    if not is_configured():
        _validate_without_config(params, engine)
        return
    keyring = first_keyring(engine)
    caller = policy.Caller(refusal=_NOBODY_TELLS if keyring.config.tenants else None)
    stamp(params, policy.decide(params, keyring, caller))


def _validate_without_config(params: SamplingParams, engine: VllmConfig | None) -> None:
    check_sampler_limits(params)
    asks_for_a_mark = params.watermarking is True
    if asks_for_a_mark and engine is None:
        logger.warning_once(
            f"A request asks for a watermark. {CONFIG_VARIABLE} is not set, and DiPmark cannot tell whether "
            "this vLLM's own watermark is on."
        )
    has_no_watermark = engine is not None and engine.watermark_config is None
    names_a_key = policy.KEY_ARGUMENT in (params.extra_args or {})
    if names_a_key or (asks_for_a_mark and has_no_watermark):
        message = f"The request asks for a watermark, but the server was started without {CONFIG_VARIABLE}."
        raise Refusal("no_config", message)
    if STAMP in (params.extra_args or {}):
        stamp(params, None)
