"""Putting saved streams back together: chat, completions, responses and messages.

Each string of a delta goes on where the last one of its name stopped. The result is a choice of a response.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.reading.json_strings import Json, turns_in
from dipmark_vllm.reading.record import Record

_MESSAGE_EVENTS = ("message_start", "message_delta", "message_stop", "content_block_", "ping")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")
# The names that the events' deltas have in a choice. Any other keeps its own.
_EVENT_FIELDS = {"response.output_text.delta": "content", "partial_json": "tool input"}
_LABELS = ("role", "type", "id", "signature")  # which each chunk repeats, or which hold no words

Finished = tuple[Record, Json]  # a reply's label, and its choice


@dataclass
class _Reply:
    line: int | None = None
    pieces: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by field
    token_ids: list[Any] = field(default_factory=list)

    def extend(self, delta: Any) -> None:
        for turn in turns_in(delta):
            for string in turn.strings:
                if string.keys and string.keys[-1] not in _LABELS:
                    self.pieces[_EVENT_FIELDS.get(string.path, string.path)].append(string.text)


class Streams:
    """The streams of one file. They may be interleaved, as each chunk names its own."""

    def __init__(self) -> None:
        self._open: dict[tuple[Any, int], _Reply] = {}
        self._event_stream_id: Any = None  # events name their stream only once

    def is_chunk(self, value: Json) -> bool:
        if _is_event(value):
            return True
        choices = value.get("choices")
        if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
            return False
        if value.get("object") == "chat.completion.chunk":
            return True
        if value.get("object") != "text_completion":
            return any("delta" in choice for choice in choices)
        # A completion's chunk looks like a whole one, but is unfinished or ends one that was.
        is_unfinished = (choice.get("finish_reason", "") is None for choice in choices)
        is_continued = (_identity(value.get("id"), choice) in self._open for choice in choices)
        return not choices or any(is_unfinished) or any(is_continued)

    def add(self, chunk: Json, source: str, line: int | None) -> Iterator[Finished]:
        """Yields the replies that `chunk` ends."""
        if _is_event(chunk):
            yield from self._add_event(chunk, source, line)
            return
        for choice in chunk["choices"]:
            identity = _identity(chunk.get("id"), choice)
            reply = self._open.setdefault(identity, _Reply(line))
            reply.extend(choice.get("delta") or {"text": choice.get("text")})
            if isinstance(choice.get("token_ids"), list):
                reply.token_ids += choice["token_ids"]
            if choice.get("finish_reason"):
                yield self._close(identity, source)

    def unfinished(self, source: str) -> Iterator[Finished]:
        return (self._close(identity, source) for identity in list(self._open))

    def _add_event(self, event: Json, source: str, line: int | None) -> Iterator[Finished]:
        kind = event["type"]
        opened = event.get("message") or event.get("response")
        if kind in ("message_start", "response.created") and isinstance(opened, dict):
            self._event_stream_id = opened.get("id")
        identity = _identity(self._event_stream_id, {})
        if kind in _LAST_EVENTS:
            self._open.setdefault(identity, _Reply(line))
            yield self._close(identity, source)
        elif "delta" in event and kind != "message_delta":
            delta = event["delta"]
            self._open.setdefault(identity, _Reply(line)).extend(
                delta if isinstance(delta, dict) else {kind: delta}
            )

    def _close(self, identity: tuple[Any, int], source: str) -> Finished:
        reply = self._open.pop(identity)
        stream_id, index = identity
        fields = {name: "".join(pieces) for name, pieces in reply.pieces.items()}
        label = Record(source, Document(""), reply.line, stream_id, index or None)
        return label, {**fields, "token_ids": reply.token_ids}


def _identity(stream_id: Any, choice: Json) -> tuple[Any, int]:
    index = choice.get("index")
    return stream_id if isinstance(stream_id, str | int) else None, index if isinstance(index, int) else 0


def _is_event(value: Json) -> bool:
    kind = value.get("type")
    return isinstance(kind, str) and kind.startswith(("response.", *_MESSAGE_EVENTS))
