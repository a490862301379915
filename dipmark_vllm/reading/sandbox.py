"""Documents are parsed in a process of their own, so one that crashes or hangs the parser costs one record.

Bytes go in and JSON comes out, through pipes, so nothing touches the disk.
"""

import json
import os
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from typing import IO, NamedTuple

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.errors import DipmarkError

TIME_LIMIT_SECONDS = 120
MEMORY_LIMIT_BYTES = 4 << 30

_REQUEST = struct.Struct("<?Q")  # whether it is HTML, and its length
_WATCH_SECONDS = 0.1

_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class Extracted(NamedTuple):
    text: str
    formatting: list[Edit]
    warnings: list[str]
    sheets: list[list[list[str]]]  # of a spreadsheet: each one's rows


class _Parser:
    def __init__(self) -> None:
        pipe = subprocess.PIPE
        # -P, so that no module is imported from the folder that is being checked.
        command = [sys.executable, "-P", "-m", __name__]
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)

    def ask(self, data: bytes, is_html: bool) -> bytes:
        """The answer is cut short where the process ended, ran out of time, or was stopped."""
        assert self.process.stdin and self.process.stdout
        answered = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(answered, _stop.get()))
        watcher.start()
        try:
            with suppress(BrokenPipeError):
                self.process.stdin.writelines([_REQUEST.pack(is_html, len(data)), data])
                self.process.stdin.flush()
            return self.process.stdout.readline()
        finally:
            answered.set()
            watcher.join()

    def _watch(self, answered: threading.Event, stop: threading.Event | None) -> None:
        deadline = time.monotonic() + TIME_LIMIT_SECONDS
        while not answered.wait(min(_WATCH_SECONDS, TIME_LIMIT_SECONDS)):
            if time.monotonic() > deadline or (stop and stop.is_set()):
                self.process.kill()
                self.process.wait()
                return


_idle: list[_Parser] = []  # each ends by itself, when this process closes its pipe


@contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """A document that this thread is parsing fails as soon as `stop` is set."""
    token = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(token)


def extract(data: bytes, is_html: bool = False) -> Extracted:
    if not find_spec("xberg"):
        raise DipmarkError("reading documents and web pages needs dipmark-vllm with the extra `documents`")
    parser = _idle_parser()
    line = parser.ask(data, is_html)
    if not line.endswith(b"\n"):
        parser.process.kill()
        parser.process.wait()
        raise DipmarkError(
            f"its reader crashed, or passed the limit of {TIME_LIMIT_SECONDS} s or "
            f"{MEMORY_LIMIT_BYTES >> 30} GiB; "
            "save it again in another format"
        )
    _idle.append(parser)
    answer = json.loads(line)
    if isinstance(answer, str):
        raise DipmarkError(answer)
    text, formatting, warnings, sheets = answer
    return Extracted(text, list(map(tuple, formatting)), warnings, sheets)


def _idle_parser() -> _Parser:
    with suppress(IndexError):
        while (parser := _idle.pop()).process.poll() is not None:
            pass
        return parser
    return _Parser()


def _serve(requests: IO[bytes], answers: IO[str]) -> None:
    from dipmark_vllm.reading import documents

    while header := requests.read(_REQUEST.size):
        is_html, length = _REQUEST.unpack(header)
        answer: Extracted | str
        try:
            answer = documents.extract(requests.read(length), is_html)
        except DipmarkError as error:
            answer = str(error)
        except Exception as error:  # a damaged file can raise anything
            answer = f"it is damaged, needs a password, or is of a kind that is not read: {error}"
        print(json.dumps(answer), file=answers, flush=True)


def _limit_resources() -> None:
    with suppress(ImportError, ValueError):  # not on every system
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would put the text on disk


if __name__ == "__main__":
    _limit_resources()
    own_output = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever the library prints must not pass for an answer
    _serve(sys.stdin.buffer, own_output)
