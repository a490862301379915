"""What must hold before the first request. A set-up that would mark wrongly, or not at all, stops here."""

from collections.abc import Iterator
from functools import partial
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from vllm import SamplingParams, envs
from vllm.config import VllmConfig

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import Decision
from dipmark_vllm.plugin.deciding.keys import ModelKeys, first_keyring
from dipmark_vllm.plugin.engine.marking import Marking, held_keys, prove_keys
from dipmark_vllm.plugin.log import logger
from dipmark_vllm.plugin.variables import PROOF_METHOD, is_configured, wants_keyed_drafts
from dipmark_vllm.plugin.vllm_internals.process import add_worker_method

if TYPE_CHECKING:
    from dipmark_vllm.plugin.processor import DipmarkProcessor

PROCESSOR = "dipmark_vllm.plugin.processor:DipmarkProcessor"
_EXACT_VERIFICATION = ("standard", "block")


def marking_for(vllm_config: VllmConfig, is_entry_point: bool) -> Marking | None:
    """Runs in every worker. None where this processor has nothing to mark."""
    add_worker_method(PROOF_METHOD, prove_keys)
    is_listed_last = _listed_processors(vllm_config)[-1:] == [PROCESSOR]
    if not is_configured() or (is_entry_point and is_listed_last):
        return None
    from dipmark_vllm.plugin.vllm_internals.worker import is_last_pipeline_stage

    if causes := list(incompatibilities(vllm_config)):
        raise refusal_to_start("; ".join(causes))
    model_keys = ModelKeys(vllm_config)
    if not is_last_pipeline_stage():
        return None
    return Marking(
        held_keys(),
        partial(_decide_unstamped, model_keys),
        entropy=(vllm_config.model_config.seed or 0, vllm_config.parallel_config.data_parallel_index),
        rows_per_request=1 + vllm_config.num_spec_tokens_for_verification,
    )


def prove_and_warm_up(vllm_config: VllmConfig, processor: "DipmarkProcessor") -> None:
    from dipmark_vllm.plugin.engine.self_test import SelfTest, warm_up

    SelfTest(vllm_config, processor).check_serving()
    warm_up(processor, {vllm_config.model_config.dtype, vllm_config.model_config.head_dtype})
    _log_active_keys(first_keyring(vllm_config))
    has_our_worker = vllm_config.parallel_config.worker_cls.startswith("dipmark_vllm.")
    if not (has_our_worker and wants_keyed_drafts()):
        warn_of_slow_drafts(vllm_config)


def _decide_unstamped(keys: ModelKeys, params: SamplingParams) -> Decision:
    from dipmark_vllm.plugin.vllm_internals.worker import first_ranks

    decision = policy.decide(params, keys.latest(), policy.UNVALIDATED)
    if decision.reason == "no_key":
        logger.warning_once(
            "DiPmark has no active key outside the tenants', so it cannot mark requests that skip "
            "validation. vLLM's own warm-up is among them."
        )
    return first_ranks(decision)  # ranks may see a changing file at different moments


def _log_active_keys(keyring: Keyring) -> None:
    for tenant, key_id in keyring.active.items():
        key = keyring.keys[key_id]
        whom = "" if tenant is None else f" for tenant {tenant}"
        described = f"key {key_id} ({key.scheme}, fingerprint {key.fingerprint})"
        logger.info("DiPmark is on%s: %s, policy %s.", whom, described, keyring.policy_of(tenant))


def warn_of_slow_drafts(vllm_config: VllmConfig) -> None:
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.draft_sample_method == "probabilistic":
        logger.warning(
            "DiPmark: marked requests accept fewer probabilistic drafts, so they run slower. Use "
            "keyed drafts, which `dipmark serve` does where it can, or set draft_sample_method to 'greedy'."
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


def refusal_to_start(cause: str) -> DipmarkError:
    return DipmarkError(f"DiPmark cannot mark text in this set-up: {cause}.")
