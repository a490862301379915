"""What receipts, metrics and the audit log cost vLLM's API process: python -m benchmarks.api_process

Two servers, one with the plugin and one without, take turns at streaming replayed outputs to 256 clients.
"""

import asyncio
import os
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import aiohttp
import numpy as np
import psutil
import typer

from benchmarks.timing import mean_ratio
from dipmark_vllm.audit.log import AuditLog
from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.launch.device import CPU_MODEL
from dipmark_vllm.launch.local_server import free_port, running, wait_until_healthy
from dipmark_vllm.launch.plan import plan_launch
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome
from dipmark_vllm.plugin.variables import AUDIT_LOG_VARIABLE

STREAMS = 256
_RECORDING_SECONDS = 0.5  # after a round, so that its last replies are paid for


class Server(NamedTuple):
    url: str
    process: psutil.Process


@contextmanager
def replaying(folder: Path, has_plugin: bool) -> Iterator[Server]:
    port = free_port()
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", AUDIT_LOG_VARIABLE: str(folder / "audit.jsonl")}
    launch = plan_launch(folder / "dipmark.toml", [f"--port={port}"], environment=environment)
    launch.command[2] = "benchmarks.replaying_server"
    if not has_plugin:
        del launch.environment["DIPMARK_CONFIG"], launch.environment["VLLM_PLUGINS"]
    url, log = f"http://127.0.0.1:{port}", folder / f"{port}.log"
    with running(launch, log) as process:
        wait_until_healthy(url, process, log)
        yield Server(url, psutil.Process(process.pid))


async def cpu_seconds(server: Server, tokens: int) -> float:
    """Of the API process, for one reply to each client."""
    messages = [{"role": "user", "content": "Tell me a story."}]
    body = {"model": CPU_MODEL, "messages": messages, "max_tokens": tokens, "stream": True}

    async def reply() -> None:
        async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
            assert (await response.read()).endswith(b"[DONE]\n\n")

    before = sum(server.process.cpu_times()[:2])
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=STREAMS)) as session:
        await asyncio.gather(*(reply() for _ in range(STREAMS)))
    await asyncio.sleep(_RECORDING_SECONDS)
    return sum(server.process.cpu_times()[:2]) - before


async def longest_stall(keyring: Keyring, folder: Path, tokens: int) -> float:
    """An idle event loop's longest wait in seconds, while 256 replies that end at once are recorded."""
    from dipmark_vllm.plugin.front.recorder import Entry, Recorder

    recorder = Recorder(AuditLog(folder / "audit.jsonl"), keyring)
    key_id = keyring.choose()
    decision = Decision(Outcome.MARKED, "policy", key_id, keyring.keys[key_id].draw_fingerprint)
    replies = [array("I", ids) for ids in np.random.default_rng(0).integers(0, 40_000, (STREAMS, tokens))]
    last = time.perf_counter()
    for reply in replies:
        recorder.finish(Entry("id", None, CPU_MODEL, decision, keyring), {0: reply})
    longest = 0.0
    closing = asyncio.create_task(asyncio.to_thread(recorder.close))
    while not closing.done():
        await asyncio.sleep(0)
        now = time.perf_counter()
        longest, last = max(longest, now - last), now
    return longest


def main(rounds: int = 24, tokens: int = 128) -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        keyring = Keyring.select(create_config(folder / "dipmark.toml", CPU_MODEL))
        with replaying(folder, False) as plain, replaying(folder, True) as marking:
            seconds: dict[Server, list[float]] = {plain: [], marking: []}
            for number in range(1 + rounds):  # the first warms up
                for server in (plain, marking) if number % 2 else (marking, plain):
                    seconds[server].append(asyncio.run(cpu_seconds(server, tokens)))
        recorded = len((folder / "audit.jsonl").read_text().splitlines())
        assert recorded == STREAMS * (1 + rounds)
        print(f"vLLM alone: {1e6 * np.mean(seconds[plain][1:]) / (STREAMS * tokens):.1f} µs of CPU a token")
        print(f"With the plugin, over that: {mean_ratio(seconds[marking][1:], seconds[plain][1:])}")
        for length in (tokens, 8000):
            stall = max(asyncio.run(longest_stall(keyring, folder, length)) for _ in range(3))
            print(f"The loop's longest wait, as replies of {length:,} tokens end: {1e3 * stall:.1f} ms")


if __name__ == "__main__":
    typer.run(main)
