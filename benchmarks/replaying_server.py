"""vLLM's API process with a stand-in for its engine, so that no model holds it up.

It imports vLLM once, which takes minutes under callgrind. Then it forks a server for each line of its input,
which is the arguments of `serve` in JSON. The log begins with the server's process id. Without
DIPMARK_CONFIG the server is vLLM as if the plugin were not installed.
"""

import asyncio
import json
import os
import random
import sys
import time
from collections.abc import Callable
from importlib import import_module
from itertools import cycle
from types import SimpleNamespace
from typing import Any

from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.engine.core_client import EngineCoreClient
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.worker.gpu.sample.logits_processor import loader

STEP_SECONDS = 0.04  # slower than the API process, or vLLM would merge outputs and do less work a token

_TOKENS = cycle(random.Random(0).choices(range(100, 40_000), k=1 << 16))


class ReplayingEngine:
    """Gives each request a random token a step."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.engine_ranks_managed = [0]
        self.engine_status = {"status": "healthy"}
        self.resources = SimpleNamespace(engine_dead=False)
        self._tokens_left: dict[str, int] = {}
        self._has_work = asyncio.Event()

    async def add_request_async(self, request: Any) -> None:
        self._tokens_left[request.request_id] = request.sampling_params.max_tokens
        self._has_work.set()

    async def get_output_async(self) -> EngineCoreOutputs:
        await self._has_work.wait()
        await asyncio.sleep(STEP_SECONDS)
        outputs = [
            EngineCoreOutput(name, [next(_TOKENS)], finish_reason=FinishReason.LENGTH if left == 1 else None)
            for name, left in self._tokens_left.items()
        ]
        self._tokens_left = {name: left - 1 for name, left in self._tokens_left.items() if left > 1}
        if not self._tokens_left:
            self._has_work.clear()
        return EngineCoreOutputs(
            outputs=outputs, scheduler_stats=SchedulerStats(), timestamp=time.monotonic()
        )

    async def call_utility_all_async(self, *_: Any) -> list[list[list[str]]]:
        """The plugin asks which keys each worker of each engine holds."""
        from dipmark_vllm.keys.config import KeyConfig

        return [[[key.draw_fingerprint for key in KeyConfig.load().keys.values()]]]

    async def get_supported_tasks_async(self) -> tuple[str]:
        return ("generate",)

    async def reset_mm_cache_async(self) -> None:
        pass

    def get_kv_cache_group_metadata(self) -> list[Any]:
        return []

    def get_kv_event_sources(self) -> dict[int, Any]:
        return {}

    def shutdown(self, timeout: float | None = None) -> None:
        pass


def stretch_timers(factor: float) -> None:
    """Lengthens the sleeps of all periodic work: uvicorn's, vLLM's and the plugin's."""

    def stretched(sleep: Callable[..., Any]) -> Callable[..., Any]:
        return lambda seconds, *rest: sleep(seconds * factor if seconds > STEP_SECONDS else seconds, *rest)

    asyncio.sleep, time.sleep = stretched(asyncio.sleep), stretched(time.sleep)


def serve(environment: dict[str, str], arguments: list[str], log: str, stretch: float) -> None:
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    print(os.getpid(), flush=True)
    stretch_timers(stretch)
    if "DIPMARK_CONFIG" not in environment:
        loader.entry_points = lambda group: []
    import_module("dipmark_vllm.launch.main").main("cpu", *arguments)


if __name__ == "__main__":
    EngineCoreClient.make_async_mp_client = ReplayingEngine
    import_module("vllm.entrypoints.cli.serve")
    for line in sys.stdin:
        if os.fork() == 0:
            serve(*json.loads(line))
            break
