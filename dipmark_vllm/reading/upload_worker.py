"""The process that reads an upload for `sandbox.read_upload`."""

from collections.abc import Iterator
from typing import Any

from dipmark_vllm.child import Parent
from dipmark_vllm.reading.packing import packed
from dipmark_vllm.reading.reader import Reader
from dipmark_vllm.reading.record import FieldNames
from dipmark_vllm.reading.sandbox import UPLOAD_MEMORY_BYTES


def _answers_to(request: tuple[dict[str, Any], str], data: bytes) -> Iterator[Any]:
    options, name = request
    reader = Reader(options["format"], FieldNames(**options["names"]), options["encoding"])
    return packed(reader.read_bytes(data, name), name)


if __name__ == "__main__":
    Parent(UPLOAD_MEMORY_BYTES).serve(_answers_to)
