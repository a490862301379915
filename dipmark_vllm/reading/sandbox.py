"""Documents are parsed in a child process, so one that crashes or hangs the parser costs one record."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from typing import Any

from dipmark_vllm.child import Child, ChildEnded, Parent
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.extracted import Extracted

TIME_LIMIT_SECONDS = 120
MEMORY_LIMIT_BYTES = 4 << 30

_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


_idle: list[Child] = []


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
    try:
        (answer,) = parser.ask(is_html, data, seconds=TIME_LIMIT_SECONDS, stop=_stop.get())
    except ChildEnded:
        raise DipmarkError(
            f"its reader crashed, or passed the limit of {TIME_LIMIT_SECONDS} s or "
            f"{MEMORY_LIMIT_BYTES >> 30} GiB; save it again in another format"
        ) from None
    _idle.append(parser)
    if isinstance(answer, str):
        raise DipmarkError(answer)
    return Extracted.from_json(answer)


def _idle_parser() -> Child:
    with suppress(IndexError):
        while not (parser := _idle.pop()).is_alive:
            parser.close()
        return parser
    return Child(__name__)


def _answers_to(is_html: bool, data: bytes) -> Iterator[list[Any] | str]:
    from dipmark_vllm.reading import documents

    try:
        yield documents.extract(data, is_html).to_json()
    except DipmarkError as error:
        yield str(error)
    except Exception as error:  # a damaged file can raise anything
        yield f"it is damaged, needs a password, or is of a kind that is not read: {error}"


if __name__ == "__main__":
    Parent(MEMORY_LIMIT_BYTES).serve(_answers_to)
