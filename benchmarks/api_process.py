"""What receipts, metrics and the audit log cost vLLM's API process: python -m benchmarks.api_process

Servers with the plugin and without it stream replayed outputs, and callgrind counts the instructions of all
their threads. That takes some minutes and needs valgrind. With --timed, CPU time is compared instead.

Some work runs by the clock: uvicorn ticks, and the plugin reads its config and scores a batch of replies.
Callgrind slows a server about 70 times, and would count that work 70 times over. `--stretch` lengthens those
periods by a factor, in every server alike.
"""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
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
from dipmark_vllm.keys.config import CONFIG_VARIABLE
from dipmark_vllm.keys.edits import create_config
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.launch.device import CPU_ENVIRONMENT, CPU_MODEL
from dipmark_vllm.launch.local_server import free_port, wait_until_healthy
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome
from dipmark_vllm.plugin.variables import AUDIT_LOG_VARIABLE, AUDIT_SECRET_VARIABLE

PLAIN, LOGGING, FINGERPRINTING = ARMS = ("vLLM alone", "receipts, metrics and the log", "fingerprints too")
BURST = 256  # replies that end at once


class Server(NamedTuple):
    url: str
    pid: int
    audit_log: Path | None

    def poll(self) -> int | None:
        return 1 if psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE else None

    def recorded(self) -> int:
        return self.audit_log.read_bytes().count(b"\n") if self.audit_log else 0


def callgrind(folder: Path) -> list[str]:
    forks_only = ["--trace-children=yes", "--trace-children-skip=*"]
    output = [f"--callgrind-out-file={folder}/callgrind.%p", "--separate-threads=yes"]
    return ["valgrind", "--quiet", "--tool=callgrind", "--instr-atstart=no", *forks_only, *output]


@contextmanager
def replaying(
    folder: Path, prefix: Sequence[str] = (), stretch: float = 1
) -> Iterator[Callable[[str], Server]]:
    """A function that starts an arm's server."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("DIPMARK")}
    parent = subprocess.Popen(
        [*prefix, sys.executable, "-m", "benchmarks.replaying_server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        env=inherited | CPU_ENVIRONMENT | {"VLLM_NO_USAGE_STATS": "1", "PYTHONHASHSEED": "0"},
        start_new_session=True,
    )

    def start(arm: str) -> Server:
        port = free_port()
        log, audit_log = folder / f"{port}.log", None if arm == PLAIN else folder / f"{port}.jsonl"
        environment = {}
        if audit_log:
            environment = {CONFIG_VARIABLE: str(folder / "dipmark.toml"), "VLLM_PLUGINS": "dipmark"}
            environment[AUDIT_LOG_VARIABLE] = str(audit_log)
        if arm == FINGERPRINTING:
            environment[AUDIT_SECRET_VARIABLE] = str(folder / "secret")
        print(json.dumps([environment, [f"--port={port}"], str(log), stretch]), file=parent.stdin, flush=True)
        while not (log.exists() and log.stat().st_size):
            assert parent.poll() is None, "vLLM could not be imported."
            time.sleep(0.2)
        server = Server(f"http://127.0.0.1:{port}", int(log.read_text().split()[0]), audit_log)
        wait_until_healthy(server.url, server, log)
        return server

    try:
        yield start
    finally:
        os.killpg(parent.pid, signal.SIGKILL)
        parent.wait()


async def load(server: Server, streams: int, tokens: int) -> None:
    """One reply to each client. It returns once they are all in the log."""
    messages = [{"role": "user", "content": "Tell me a story."}]
    body = {"model": CPU_MODEL, "messages": messages, "max_tokens": tokens, "stream": True}

    async def reply() -> None:
        async with session.post(f"{server.url}/v1/chat/completions", json=body) as response:
            events = await response.read()
        assert events.endswith(b"[DONE]\n\n")
        assert ("X-Dipmark-Key" in response.headers) == bool(server.audit_log)

    expected = server.recorded() + streams
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=streams)) as session:
        await asyncio.gather(*(reply() for _ in range(streams)))
    async with asyncio.timeout(60):
        while server.audit_log and server.recorded() < expected:
            await asyncio.sleep(0.05)


def instructions(server: Server, folder: Path, streams: int, tokens: int) -> list[float]:
    """A token, on each thread that ran. The first is the event loop's."""

    def tell(command: str) -> None:
        words = ["vgdb", f"--pid={server.pid}", "--max-invoke-ms=0", *command.split()]
        subprocess.run(words, check=True, capture_output=True, timeout=300)

    asyncio.run(load(server, streams, tokens=16))  # so that lazy imports and first calls are not counted
    tell("instrumentation on")
    asyncio.run(load(server, streams, tokens))
    tell("dump")
    tell("instrumentation off")
    counts = []
    for dump in sorted(folder.glob(f"callgrind.{server.pid}.*")):
        counts += map(int, re.findall(rb"(?m)^totals: (\d+)", dump.read_bytes()))
        dump.unlink()
    return [count / (streams * tokens) for count in counts]


def compare_instructions(folder: Path, streams: int, tokens: int, stretch: float) -> None:
    if not shutil.which("valgrind"):
        raise SystemExit("Counting instructions needs valgrind. Install it, or pass --timed.")
    totals = {}
    with replaying(folder, callgrind(folder), stretch) as start:
        for arm in ARMS:
            server = start(arm)
            loop, *others = instructions(server, folder, streams, tokens)
            os.kill(server.pid, signal.SIGKILL)
            totals[arm] = loop + sum(others)
            count = f"{totals[arm]:,.0f} instructions a token ({sum(others):,.0f} off the event loop)"
            print(f"{arm}: {count}, {totals[arm] / totals[PLAIN]:.3f} of vLLM's", flush=True)


def compare_times(folder: Path, streams: int, tokens: int, rounds: int) -> None:
    seconds: dict[str, list[float]] = {arm: [] for arm in ARMS}
    with replaying(folder) as start:
        servers = {arm: start(arm) for arm in ARMS}
        for number in range(1 + rounds):  # the first warms up
            for arm in ARMS if number % 2 else ARMS[::-1]:
                process = psutil.Process(servers[arm].pid)
                before = sum(process.cpu_times()[:2])
                asyncio.run(load(servers[arm], streams, tokens))
                seconds[arm].append(sum(process.cpu_times()[:2]) - before)
    print(f"{PLAIN}: {1e6 * np.mean(seconds[PLAIN][1:]) / (streams * tokens):.1f} µs of CPU a token")
    for arm in ARMS[1:]:
        print(f"{arm}: {mean_ratio(seconds[arm][1:], seconds[PLAIN][1:])} of vLLM's")


async def longest_stall(keyring: Keyring, folder: Path, tokens: int) -> float:
    """An idle event loop's longest wait in seconds, while 256 replies that end at once are recorded."""
    from dipmark_vllm.plugin.front.recorder import Entry, Recorder

    recorder = Recorder(AuditLog(folder / "audit.jsonl"), keyring)
    key_id = keyring.choose()
    decision = Decision(Outcome.MARKED, "policy", key_id, keyring.keys[key_id].draw_fingerprint)
    replies = [array("I", ids) for ids in np.random.default_rng(0).integers(0, 40_000, (BURST, tokens))]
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


def main(
    streams: int = 32, tokens: int = 128, stretch: float = 20, timed: bool = False, rounds: int = 24
) -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        keyring = Keyring.select(create_config(folder / "dipmark.toml", CPU_MODEL))
        if timed:
            compare_times(folder, streams, tokens, rounds)
        else:
            compare_instructions(folder, streams, tokens, stretch)
        for length in (tokens, 8000):
            stall = max(asyncio.run(longest_stall(keyring, folder, length)) for _ in range(3))
            print(f"The loop's longest wait, as replies of {length:,} tokens end: {1e3 * stall:.1f} ms")


if __name__ == "__main__":
    typer.run(main)
