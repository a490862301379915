"""The worker class that `dipmark serve` passes to vLLM: its own, with the fast path installed."""

import os
from typing import Any

from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.engine.drafts import KeyedDrafts, obstacle_to_keying
from dipmark_vllm.plugin.engine.marker import Marker
from dipmark_vllm.plugin.engine.sampler import MarkingSampler
from dipmark_vllm.plugin.engine.self_test import self_test
from dipmark_vllm.plugin.engine.startup import logger, warn_of_slow_drafts
from dipmark_vllm.plugin.variables import KEYED_DRAFTS_VARIABLE
from dipmark_vllm.plugin.vllm_internals import Worker as VllmWorker


class Worker(VllmWorker):
    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        sampler = getattr(self.model_runner, "sampler", None)
        last_processor = getattr(sampler, "logits_processors", [None])[-1]
        if (marker := getattr(last_processor, "marker", None)) is None:
            return
        self._install_sampler(sampler, marker)
        if self.vllm_config.speculative_config is not None and os.environ.get(KEYED_DRAFTS_VARIABLE) == "1":
            self._install_keyed_drafts(marker)

    def _install_sampler(self, sampler: Any, marker: Marker) -> None:
        if not vllm_internals.is_known_sampler(sampler):
            logger.warning("DiPmark does not know this sampler, and marks through the slower logits path.")
            return
        self_test(self.vllm_config, marker, MarkingSampler)
        vllm_internals.replace_sampler(self.model_runner, MarkingSampler(sampler, marker))
        logger.info("DiPmark hands its tokens straight to the sampler.")

    def _install_keyed_drafts(self, marker: Marker) -> None:
        speculator = self.model_runner.speculator
        obstacle = obstacle_to_keying(speculator, self.vllm_config.speculative_config)
        if not isinstance(self.model_runner.sampler, MarkingSampler):
            obstacle = "only DiPmark's own sampler tells vLLM the temperature at which they are drawn"
        if obstacle:
            logger.warning("DiPmark's keyed drafts stay off: %s.", obstacle)
            warn_of_slow_drafts(self.vllm_config)
            return
        KeyedDrafts(speculator, marker)
        logger.info("DiPmark's keyed drafts are on.")
