"""Taking requests in with bounded memory and time, and working on a few at once."""

import asyncio
import threading
from collections.abc import Callable
from typing import TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

T = TypeVar("T")

MAX_BODY_BYTES = 64 << 20
IDLE_SECONDS = 20  # that an upload may stall
UPLOAD_SECONDS = 300

_RETRY_SECONDS = 5


class Lane:
    """Requests of one size class, which queue among themselves."""

    def __init__(self, threads: int, most_requests: int, most_bytes: int) -> None:
        self._threads = CapacityLimiter(threads)
        self._free_requests = most_requests
        self._free_bytes = most_bytes

    async def run(self, request: Request, size: int, work: Callable[[bytes, threading.Event], T]) -> T:
        """`work` gets the body, and an event that is set if nobody waits for its result any more."""
        if self._free_requests == 0 or self._free_bytes < size:
            raise HTTPException(
                503, "the verifier is busy; try again shortly", {"Retry-After": str(_RETRY_SECONDS)}
            )
        self._free_requests -= 1
        self._free_bytes -= size
        abandoned = threading.Event()
        watcher = None
        try:
            body = await _body(request)
            watcher = asyncio.create_task(_set_on_disconnect(request, abandoned))
            return await to_thread.run_sync(_unless_abandoned, work, body, abandoned, limiter=self._threads)
        finally:
            abandoned.set()
            if watcher:
                watcher.cancel()
            self._free_requests += 1
            self._free_bytes += size


class Intake:
    def __init__(self) -> None:
        self._small = Lane(threads=4, most_requests=128, most_bytes=MAX_BODY_BYTES)
        # A small archive can unpack to minutes of work, which a pasted text must not wait for.
        self._small_files = Lane(threads=4, most_requests=128, most_bytes=MAX_BODY_BYTES)
        self._large = Lane(threads=1, most_requests=16, most_bytes=3 * MAX_BODY_BYTES)

    async def run(
        self, request: Request, largest_small: int, work: Callable[[bytes, threading.Event], T]
    ) -> T:
        size = int(request.headers.get("content-length", MAX_BODY_BYTES))
        if size > MAX_BODY_BYTES:
            raise _too_large()
        if size > largest_small:
            return await self._large.run(request, size, work)
        has_files = request.headers.get("content-type", "").startswith("multipart/")
        return await (self._small_files if has_files else self._small).run(request, size, work)


def stop_if(abandoned: threading.Event) -> None:
    if abandoned.is_set():
        raise _gone()


def _unless_abandoned(
    work: Callable[[bytes, threading.Event], T], body: bytes, abandoned: threading.Event
) -> T:
    stop_if(abandoned)
    return work(body, abandoned)


async def _body(request: Request) -> bytes:
    body = bytearray()
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS), asyncio.timeout(IDLE_SECONDS) as idle:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise _too_large()
                idle.reschedule(loop.time() + IDLE_SECONDS)
    except TimeoutError:
        raise HTTPException(408, "the upload stalled, or took too long", {"Connection": "close"}) from None
    except ClientDisconnect:
        raise _gone() from None
    return bytes(body)


async def _set_on_disconnect(request: Request, abandoned: threading.Event) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    abandoned.set()


def _too_large() -> HTTPException:
    return HTTPException(413, f"the request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")


def _gone() -> HTTPException:
    return HTTPException(499, "the client went away")
