"""A Python process that answers requests through pipes, and that can be killed at any moment.

A request is a line of JSON, and then raw bytes. Each answer is a line of JSON, and an empty line follows
the last. Nothing touches the disk, and nothing that a child writes is unpickled.

A child that has not finished its request is never asked again: it is killed.
"""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any, Literal

from dipmark_vllm.errors import DipmarkError

Cause = Literal["crashed", "ran out of time", "was stopped"]

_END = b"\n"
_WATCH_SECONDS = 0.1


class ChildEnded(DipmarkError):
    """The child ended before its last answer. Those that it gave are whole."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(f"the process {cause}")
        self.cause = cause


class Child:
    """Runs `module`, which serves a `Parent`. An idle child ends by itself when this process does."""

    def __init__(
        self,
        module: str,
        environment: Mapping[str, str] | None = None,
        log: IO[Any] | None = None,
        has_children: bool = False,
    ) -> None:
        """One that `has_children` leads a process group, so that they are killed with it."""
        self._leads_a_group = has_children and hasattr(os, "killpg")
        command = [sys.executable, "-P", "-m", module]  # -P imports nothing from the working folder
        pipe = subprocess.PIPE
        stderr = log or subprocess.DEVNULL
        self.process = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=stderr,
            env=environment,
            start_new_session=self._leads_a_group,
        )

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    def ask(
        self, request: Any, data: bytes = b"", *, seconds: float, stop: threading.Event | None = None
    ) -> Generator[Any, None, None]:
        """The answers, as they come. Setting `stop`, or closing the generator early, kills the child.

        `seconds` limits the sum of all waits for the child. What the caller spends on an answer is free.
        """
        assert self.process.stdout
        watch = _Watch(self._kill, seconds, stop)
        is_finished = False
        try:
            with watch:
                self._send(request, data)
                while (line := self.process.stdout.readline()) != _END:
                    if not line.endswith(b"\n"):
                        raise ChildEnded(watch.cause or "crashed")
                    with watch.paused():
                        yield json.loads(line)
            is_finished = True
        finally:
            # The watch may have killed it just after its last answer.
            if not is_finished or watch.cause:
                self.close()

    def close(self) -> None:
        assert self.process.stdin and self.process.stdout
        self._kill()
        self.process.stdout.close()
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def _kill(self) -> None:
        if self._leads_a_group and self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):  # it has ended by itself
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def _send(self, request: Any, data: bytes) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # the missing answer will tell
            self.process.stdin.writelines([_line([request, len(data)]), data])
            self.process.stdin.flush()


class _Watch:
    """Kills a process from another thread, which ends any read or write that is blocked on it."""

    def __init__(self, kill: Callable[[], None], seconds: float, stop: threading.Event | None) -> None:
        self.cause: Cause | None = None
        self._kill = kill
        self._deadline = time.monotonic() + seconds
        self._stop = stop
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> None:
        if cause := self._cause_to_kill():
            raise ChildEnded(cause)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The clock stands still. `stop` is still heeded."""
        seconds_left = self._deadline - time.monotonic()
        self._deadline = math.inf
        yield
        self._deadline = time.monotonic() + seconds_left

    def _run(self) -> None:
        while not self._done.wait(_WATCH_SECONDS):
            self.cause = self._cause_to_kill()
            if self.cause:
                self._kill()
                return

    def _cause_to_kill(self) -> Cause | None:
        if self._stop and self._stop.is_set():
            return "was stopped"
        return "ran out of time" if time.monotonic() > self._deadline else None


class Parent:
    """The child's end of the pipes. Make it before importing anything that prints or takes much memory."""

    def __init__(self, memory_bytes: int | None = None) -> None:
        _limit_resources(memory_bytes)
        # It stays open until the process is gone, so a crash is seen only once its cause is in the log.
        self._answers = os.fdopen(os.dup(1), "wb", closefd=False)
        os.dup2(2, 1)  # whatever a library prints must not pass for an answer

    def serve(self, answers_to: Callable[[Any, bytes], Iterable[Any]]) -> None:
        requests = sys.stdin.buffer
        while line := requests.readline():
            request, length = json.loads(line)
            for answer in answers_to(request, requests.read(length)):
                self._write(_line(answer))
            self._write(_END)

    def _write(self, line: bytes) -> None:
        self._answers.write(line)
        self._answers.flush()


def _line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _limit_resources(memory_bytes: int | None) -> None:
    with suppress(ImportError, ValueError):  # not on every system
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core dump would put the text on disk
        if memory_bytes is not None:
            _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)  # a child's child may need more
            resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, ceiling))
