"""Parsing in child processes, under limits of time and memory.

Every document has one, so a document that crashes or hangs its parser costs one record. An upload is read
wholly in another, so the verifier's own process never looks inside a file.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict
from importlib.util import find_spec
from typing import Any

from dipmark_vllm.child import Child, ChildEnded, Parent
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.extracted import Extracted
from dipmark_vllm.reading.packing import unpacked
from dipmark_vllm.reading.record import ReadingOptions, Record

TIME_LIMIT_SECONDS = 120
MEMORY_LIMIT_BYTES = 4 << 30
UPLOAD_SECONDS = 600  # for all that is inside one file
UPLOAD_MEMORY_BYTES = 3 << 29

_LIBRARIES = ("xberg", "lxml", "olefile", "pypdfium2")

_idle: list[Child] = []
_idle_readers: list[Child] = []


def extract(data: bytes, is_html: bool = False) -> Extracted:
    if not all(map(find_spec, _LIBRARIES)):
        raise DipmarkError("reading documents and web pages needs dipmark-vllm with the extra `documents`")
    parser = _idle_parser()
    try:
        (answer,) = parser.ask(is_html, data, seconds=TIME_LIMIT_SECONDS)
    except ChildEnded:
        raise DipmarkError(
            f"its reader crashed, or passed the limit of {TIME_LIMIT_SECONDS} s or "
            f"{MEMORY_LIMIT_BYTES >> 30} GiB; save it again in another format"
        ) from None
    _idle.append(parser)
    if isinstance(answer, str):
        raise DipmarkError(answer)
    return Extracted.from_json(answer)


def read_upload(
    reader: ReadingOptions, data: bytes, name: str, stop: threading.Event | None = None
) -> Iterator[Record]:
    """The records come as they are read, without their `fields`. Setting `stop` ends the reading."""
    child = _living(_idle_readers) or _new_reader()
    try:
        with closing(child.ask([asdict(reader), name], data, seconds=UPLOAD_SECONDS, stop=stop)) as answers:
            yield from map(unpacked, answers)
    except ChildEnded:
        cause = "it needs too much time or memory, so it was not read to its end; split it into smaller files"
        yield Record(name, DipmarkError(cause))
    else:
        _idle_readers.append(child)


def _idle_parser() -> Child:
    return _living(_idle) or Child(__name__)


def _new_reader() -> Child:
    # NumPy reserves memory for a thread on every core, which would count against the limit.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return Child("dipmark_vllm.reading.upload_worker", environment, has_children=True)


def _living(idle: list[Child]) -> Child | None:
    with suppress(IndexError):
        while not (child := idle.pop()).is_alive:
            child.close()
        return child
    return None


def _answers_to(is_html: bool, data: bytes) -> Iterator[list[Any] | str]:
    from dipmark_vllm.reading import documents

    try:
        yield documents.extract(data, is_html).to_json()
    except DipmarkError as error:
        yield str(error)
    except Exception:  # a damaged file can raise anything
        yield "it is damaged, or is of a kind that is not read; ask for a new copy as .docx or PDF"


if __name__ == "__main__":
    Parent(MEMORY_LIMIT_BYTES).serve(_answers_to)
