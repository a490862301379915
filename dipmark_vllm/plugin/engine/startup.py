"""What must hold before the first request. A set-up that would mark wrongly, or not at all, stops here."""

import logging
import os
from collections.abc import Iterator
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import config_path
from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import Decision
from dipmark_vllm.plugin.engine_keys import (
    PROOF_METHOD,
    ModelKeys,
    first_keyring,
    held_keys,
    is_configured,
    prove_keys,
    served_tokenizer,
)
from dipmark_vllm.plugin.variables import KEYED_DRAFTS_VARIABLE, ray_variables

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

    from dipmark_vllm.plugin.engine.marker import Marker

logger = init_logger("vllm.dipmark")  # under vLLM's name, so that its log settings apply

PROCESSOR = "dipmark_vllm.plugin.processor:DipmarkProcessor"
_EXACT_VERIFICATION = ("standard", "block")


def prepare_process() -> None:
    """Runs wherever the entry point loads, which includes set-ups that never construct a processor."""
    if not is_configured():
        return
    held_keys()  # a broken config stops vLLM at once
    if current_platform.uses_standalone_cpu_model_runner():
        raise _refusal("vLLM's standalone CPU runner ignores logits processors; install Triton")
    os.environ.update(ray_variables(os.environ))
    # vLLM speaks of its own watermark, and would tell the operator that marked requests are not.
    logging.getLogger("vllm.config.vllm").addFilter(
        lambda record: "the engine has no watermark configuration" not in str(record.msg)
    )


def is_listed_last(vllm_config: VllmConfig) -> bool:
    return _listed_processors(vllm_config)[-1:] == [PROCESSOR]


def start_marker(vllm_config: VllmConfig, states: "LogitsProcRequestState") -> "Marker | None":
    """Runs in every worker. None where this one has nothing to mark."""
    vllm_internals.add_worker_method(PROOF_METHOD, prove_keys)
    if not is_configured():
        return None
    from dipmark_vllm.plugin.engine.marker import Marker
    from dipmark_vllm.plugin.engine.self_test import self_test, warm_up

    if causes := list(incompatibilities(vllm_config)):
        raise _refusal("; ".join(causes))
    keyring = first_keyring(vllm_config)
    if not vllm_internals.get_pp_group().is_last_rank:
        return None

    model = vllm_config.model_config
    entropy = model.seed or 0, vllm_config.parallel_config.data_parallel_index
    rows_per_request = 1 + vllm_config.num_spec_tokens_for_verification
    model_keys = ModelKeys(config_path(), served_tokenizer(vllm_config))
    marker = Marker(partial(_decide_unstamped, model_keys), held_keys(), states, entropy, rows_per_request)
    self_test(vllm_config, marker)
    warm_up(marker, {model.dtype, model.head_dtype})

    for tenant, key_id in keyring.active.items():
        key = keyring.keys[key_id]
        whom = "" if tenant is None else f" for tenant {tenant}"
        settings = (
            f"key {key_id} ({key.scheme}, fingerprint {key.fingerprint}), policy {keyring.policy_of(tenant)}"
        )
        logger.info("DiPmark is on%s: %s.", whom, settings)
    has_our_worker = vllm_config.parallel_config.worker_cls.startswith("dipmark_vllm.")
    if not (has_our_worker and os.environ.get(KEYED_DRAFTS_VARIABLE) == "1"):
        warn_of_slow_drafts(vllm_config)
    return marker


def _decide_unstamped(keys: ModelKeys, params: "SamplingParams") -> Decision:
    decision = policy.decide_unchecked(params, keys.latest())
    if decision.reason == "no_key":
        logger.warning_once(
            "DiPmark has no active key outside the tenants', so it cannot mark requests that skip "
            "validation. vLLM's own warm-up is among them."
        )
    # Ranks may see a changing file at different moments, so the first one's decision counts.
    return vllm_internals.get_tp_group().broadcast_object(decision)


def warn_of_slow_drafts(vllm_config: VllmConfig) -> None:
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.draft_sample_method == "probabilistic":
        logger.warning(
            "DiPmark: marked requests accept fewer probabilistic drafts, so they run slower. Use "
            "`dipmark serve --keyed-drafts`, or set draft_sample_method to 'greedy'."
        )


def incompatibilities(vllm_config: VllmConfig) -> Iterator[str]:
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    if vllm_config.watermark_config is not None:
        yield "--watermark-config turns on vLLM's own watermark, and only one can draw the token"
    if model.logprobs_mode.startswith("processed"):
        yield f"--logprobs-mode {model.logprobs_mode} would report the drawn token as certain; use a raw mode"
    if model.return_sampling_mask:
        yield "--return-sampling-mask would hold the drawn token only"
    if model.enable_trace_replay:
        yield "--enable-trace-replay lets a request dictate unmarked tokens"
    if model.is_diffusion:
        yield "diffusion models do not sample left to right"
    if envs.VLLM_USE_RUST_FRONTEND is not False:
        yield "the Rust front end (VLLM_USE_RUST_FRONTEND) skips the check of each request's toggle"
    if speculation is not None and speculation.rejection_sample_method not in _EXACT_VERIFICATION:
        yield f"rejection_sample_method '{speculation.rejection_sample_method}' accepts unmarked drafts"

    yield from _wrong_order(vllm_config)


def _wrong_order(vllm_config: VllmConfig) -> Iterator[str]:
    listed = _listed_processors(vllm_config)
    installed = [point.value for point in entry_points(group="vllm.logits_processors")]
    order = installed + listed
    is_listed_too_early = any(map(_is_ours, listed[:-1]))
    is_followed_by_another = bool(order) and not _is_ours(order[-1])
    if is_listed_too_early or is_followed_by_another:
        # Some models append a processor of their own, unless it is listed already. So all are named.
        right_list = " ".join([*(name for name in listed if not _is_ours(name)), PROCESSOR])
        yield (
            f"DiPmark must be the last logits processor, once, but the order is {', '.join(order)}; "
            f"pass --logits-processors {right_list}"
        )


def _is_ours(processor: str) -> bool:
    return processor.startswith("dipmark_vllm.")


def _listed_processors(vllm_config: VllmConfig) -> list[str]:
    listed = vllm_config.model_config.logits_processors or ()
    return [each if isinstance(each, str) else f"{each.__module__}:{each.__qualname__}" for each in listed]


def _refusal(cause: str) -> DipmarkError:
    return DipmarkError(f"DiPmark cannot mark text in this set-up: {cause}.")
