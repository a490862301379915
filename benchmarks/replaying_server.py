"""`dipmark serve` with the engine's outputs replayed, so that no model holds the API process up.

Without DIPMARK_CONFIG it is vLLM as if the plugin were not installed.
"""

import asyncio
import os
import random
import sys
import time
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import AsyncMPClient
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.worker.gpu.sample.logits_processor import loader

from dipmark_vllm.launch.main import main

STEP_SECONDS = 0.04  # slower than the API process, or vLLM would merge outputs and do less work a token

_tokens_left: dict[str, int] = {}
_TOKENS = random.Random(0).choices(range(100, 40_000), k=1 << 16)
_outputs_made = 0


async def _add_request(_: AsyncMPClient, request: Any) -> None:
    _tokens_left[request.request_id] = request.sampling_params.max_tokens


async def _next_step(_: AsyncMPClient) -> EngineCoreOutputs:
    global _outputs_made
    await asyncio.sleep(STEP_SECONDS)
    outputs = []
    for request_id, left in list(_tokens_left.items()):
        _outputs_made += 1
        token = _TOKENS[_outputs_made % len(_TOKENS)]
        outputs.append(
            EngineCoreOutput(request_id, [token], finish_reason=FinishReason.LENGTH if left == 1 else None)
        )
        _tokens_left[request_id] -= 1
        if left == 1:
            del _tokens_left[request_id]
    return EngineCoreOutputs(outputs=outputs, scheduler_stats=SchedulerStats(), timestamp=time.monotonic())


if __name__ == "__main__":
    AsyncMPClient.add_request_async = _add_request
    AsyncMPClient.get_output_async = _next_step
    if "DIPMARK_CONFIG" not in os.environ:
        loader.entry_points = lambda group: []
    main(*sys.argv[1:])
