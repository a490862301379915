"""What must hold before the first request. A set-up that would mark wrongly, or not at all, stops here."""

import logging
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.plugin.served import configured, served_keys

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

    from dipmark_vllm.plugin.marker import Marker

logger = init_logger("vllm.dipmark")  # under vLLM's name, so that its log settings apply

PROCESSOR = "dipmark_vllm.plugin.processor:DipmarkProcessor"
_EXACT_VERIFICATION = ("standard", "block")


def prepare_process() -> None:
    """Runs wherever the entry point loads, which includes set-ups that never construct a processor."""
    if configured() is None:
        return
    if current_platform.uses_standalone_cpu_model_runner():
        raise _refusal("vLLM's standalone CPU runner ignores logits processors; install Triton")
    # vLLM speaks of its own watermark, and would tell the operator that marked requests are not.
    logging.getLogger("vllm.config.vllm").addFilter(
        lambda record: "the engine has no watermark configuration" not in str(record.msg)
    )


def is_listed_last(vllm_config: VllmConfig) -> bool:
    return _listed_processors(vllm_config)[-1:] == [PROCESSOR]


def start_marker(vllm_config: VllmConfig, states: "LogitsProcRequestState") -> "Marker | None":
    """None where this process has nothing to mark."""
    if configured() is None:
        return None
    from vllm.distributed import get_pp_group

    from dipmark_vllm.plugin.marker import Marker
    from dipmark_vllm.plugin.self_test import self_test, warm_up

    if causes := list(incompatibilities(vllm_config)):
        raise _refusal("; ".join(causes))
    served = served_keys(vllm_config)
    if served is None or not get_pp_group().is_last_rank:
        return None

    entropy = vllm_config.model_config.seed or 0, vllm_config.parallel_config.data_parallel_index
    rows_per_request = 1 + vllm_config.num_spec_tokens_for_verification
    self_test(vllm_config, served, states, rows_per_request)
    marker = Marker(served, states, entropy, rows_per_request)
    warm_up(marker, states, {vllm_config.model_config.dtype, vllm_config.model_config.head_dtype})

    key = served.keys[served.active]
    logger.info(
        "DiPmark is on: key %s (%s, fingerprint %s), policy %s.",
        *(served.active, key.scheme, key.fingerprint, served.policy),
    )
    speculation = vllm_config.speculative_config
    if speculation is not None and speculation.draft_sample_method == "probabilistic":
        logger.warning(
            "DiPmark: marked requests accept fewer probabilistic drafts, so they run slower. "
            "Set draft_sample_method to 'greedy', which is accepted as often as without the mark."
        )
    return marker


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

    listed = _listed_processors(vllm_config)
    installed = [point.value for point in entry_points(group="vllm.logits_processors")]
    is_ours = [name.startswith("dipmark_vllm.") for name in installed + listed]
    if sum(is_ours[len(installed) :]) > is_listed_last(vllm_config) or not all(is_ours[-1:]):
        yield (
            f"DiPmark must be the last logits processor, once, but the order is "
            f"{', '.join(installed + listed)}; end --logits-processors with {PROCESSOR}"
        )


def _listed_processors(vllm_config: VllmConfig) -> list[str]:
    listed = vllm_config.model_config.logits_processors or ()
    return [each if isinstance(each, str) else f"{each.__module__}:{each.__qualname__}" for each in listed]


def _refusal(cause: str) -> DipmarkError:
    return DipmarkError(f"DiPmark cannot mark text in this set-up: {cause}.")
