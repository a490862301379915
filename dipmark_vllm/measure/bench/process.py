"""Starting the load generator, handing it jobs, and stopping it on time."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dipmark_vllm.connection import redactor_of
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.measure.client import Client

_SCRIPT = Path(__file__).with_name("load_generator.py")


@dataclass(frozen=True)
class Reply:
    error: str | None
    first_token_seconds: float
    seconds: float
    token_ids: list[int]


# Sends request bodies at a concurrency. Returns the seconds that they took, and their replies in order.
Send = Callable[[list[dict[str, Any]], int], tuple[float, list[Reply]]]


@contextmanager
def load_generator(client: Client, time_limit: float) -> Iterator[Send]:
    """After `time_limit` seconds the requests in flight are dropped, and sending raises TimeoutError."""
    if not find_spec("vllm"):
        raise DipmarkError("The load test needs vLLM: install dipmark-vllm with the extra `serve`.")
    # vLLM's client would send whatever OPENAI_API_KEY holds, which may be meant for someone else.
    environment = os.environ | {"OPENAI_API_KEY": client.api_key, "VLLM_PLUGINS": ""}
    redactor = redactor_of(client.api_key)  # the generator passes on the words of the server
    expired = threading.Event()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT], stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
        )

        def expire() -> None:
            expired.set()
            process.kill()

        def send(bodies: list[dict[str, Any]], concurrency: int) -> tuple[float, list[Reply]]:
            assert process.stdin and process.stdout
            job = {"url": client.url, "model": client.model, "concurrency": concurrency, "bodies": bodies}
            with suppress(BrokenPipeError):
                print(json.dumps(job), file=process.stdin, flush=True)
            line = process.stdout.readline()
            if line.endswith("\n"):
                answer = redactor.answer(json.loads(line))
                return answer["seconds"], [Reply(**reply) for reply in answer["replies"]]
            if expired.is_set():
                raise TimeoutError
            log.seek(0)
            last_words = redactor.text(log.read()).strip().rpartition("\n")[2]
            raise DipmarkError(f"vLLM's load generator stopped with status {process.wait()}: {last_words!r}")

        timer = threading.Timer(time_limit, expire)
        timer.start()
        with suppress(BrokenPipeError), process:
            try:
                yield send
            finally:
                timer.cancel()
                process.kill()
