"""Starting the load generator, handing it jobs, and stopping it on time."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from dipmark_vllm.child import Child, ChildEnded
from dipmark_vllm.connection import redactor_of
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.measure.client import Client

_MODULE = "dipmark_vllm.measure.bench.load_generator"


@dataclass(frozen=True)
class Reply:
    error: str | None
    first_token_seconds: float
    seconds: float
    token_ids: list[int]


# Sends request bodies to a server at a concurrency. Returns their time in seconds, and the replies in order.
Send = Callable[[Client, list[dict[str, Any]], int], tuple[float, list[Reply]]]


@contextmanager
def load_generator(api_key: str, time_limit: float) -> Iterator[Send]:
    """It starts at once, and is ready some seconds later.

    After `time_limit` seconds the requests in flight are dropped, and sending raises TimeoutError.
    """
    if not find_spec("vllm"):
        raise DipmarkError("The load test needs vLLM: install dipmark-vllm with the extra `serve`.")
    # vLLM's client would send whatever OPENAI_API_KEY holds, which may be meant for someone else.
    environment = os.environ | {"OPENAI_API_KEY": api_key, "VLLM_PLUGINS": ""}
    redactor = redactor_of(api_key)  # the generator passes on the words of the server
    deadline = time.monotonic() + time_limit
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        closing(Child(_MODULE, environment, log)) as child,
    ):

        def send(client: Client, bodies: list[dict[str, Any]], concurrency: int) -> tuple[float, list[Reply]]:
            job = {"url": client.url, "model": client.model, "concurrency": concurrency, "bodies": bodies}
            try:
                (answer,) = map(redactor.answer, child.ask(job, seconds=deadline - time.monotonic()))
            except ChildEnded as ended:
                if ended.cause == "ran out of time":
                    raise TimeoutError from None
                log.seek(0)
                last_words = redactor.text(log.read()).strip().rpartition("\n")[2]
                status = child.process.returncode
                raise DipmarkError(
                    f"vLLM's load generator stopped with status {status}: {last_words!r}"
                ) from None
            return answer["seconds"], [Reply(**reply) for reply in answer["replies"]]

        yield send
