"""The worker class that `dipmark serve` passes to vLLM: its own, with the fast path installed.

Both of its additions only make serving faster. Where one does not fit this vLLM, it stays off.
"""

from typing import Any

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.plugin.engine.drafts import key_drafts
from dipmark_vllm.plugin.engine.startup import warn_of_slow_drafts
from dipmark_vllm.plugin.log import logger
from dipmark_vllm.plugin.processor import DipmarkProcessor
from dipmark_vllm.plugin.variables import wants_keyed_drafts
from dipmark_vllm.plugin.vllm_internals.worker import ModelRunner, worker_class

_MISFITS = (DipmarkError, ImportError)


class Worker(worker_class()):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        runner = ModelRunner(self)
        processor = runner.last_processor()
        if not (isinstance(processor, DipmarkProcessor) and processor.is_active):
            return
        has_fast_path = _try_fast_path(runner, processor)
        if runner.config.speculative_config is not None and wants_keyed_drafts():
            has_keyed_drafts = _try_keyed_drafts(runner, processor, has_fast_path)
            if not has_keyed_drafts:
                warn_of_slow_drafts(runner.config)


def _try_fast_path(runner: ModelRunner, processor: DipmarkProcessor) -> bool:
    try:
        from dipmark_vllm.plugin.engine.sampler import MarkingSampler
        from dipmark_vllm.plugin.engine.self_test import SelfTest

        sampler = MarkingSampler(runner.current_sampler(), processor)
        SelfTest(runner.config, processor, MarkingSampler).check_serving()
        runner.replace_sampler(sampler)
    except _MISFITS as misfit:
        logger.warning("DiPmark marks through the slower logits path. %s", misfit)
        return False
    logger.info("DiPmark hands its tokens straight to the sampler.")
    return True


def _try_keyed_drafts(runner: ModelRunner, processor: DipmarkProcessor, has_fast_path: bool) -> bool:
    try:
        from dipmark_vllm.plugin.engine.self_test import SelfTest
        from dipmark_vllm.plugin.vllm_internals.drafting import Speculator

        speculator = Speculator(runner.current_speculator())
        if obstacle := speculator.obstacle() or _obstacle_to_verifying(runner, has_fast_path):
            logger.info("DiPmark's keyed drafts stay off, because %s.", obstacle)
            return False
        SelfTest(runner.config, processor).check_drafting(speculator)
    except _MISFITS as misfit:
        logger.warning("DiPmark's keyed drafts stay off. %s", misfit)
        return False
    key_drafts(speculator, processor)
    logger.info("DiPmark's keyed drafts are on.")
    return True


def _obstacle_to_verifying(runner: ModelRunner, has_fast_path: bool) -> str | None:
    """Verification divides by the draft's probabilities, at the temperature that vLLM believes it had."""
    if not has_fast_path:
        return "only the fast path tells vLLM the temperature of a raised request"
    if runner.config.speculative_config.draft_temperature_scale not in (None, 1.0):
        return "draft_temperature_scale is set"
    return None
