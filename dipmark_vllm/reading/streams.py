"""Putting saved streams back together: chat, completions, responses and messages."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.record import Record
from dipmark_vllm.reading.replies import Json, without_reasoning

_MESSAGE_EVENTS = ("message_start", "message_delta", "message_stop", "content_block_", "ping")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


@dataclass
class _Reply:
    line: int | None = None
    pieces: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    has_other_output: bool = False  # reasoning or a tool call, which its ids would include


class Streams:
    """The streams of one file. They may be interleaved, as each chunk names its own."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._open: dict[tuple[Any, int], _Reply] = defaultdict(_Reply)
        self._event_stream_id: Any = None  # events name their stream only once

    def is_chunk(self, value: Json) -> bool:
        if _is_event(value) or value.get("object") == "chat.completion.chunk":
            return True
        choices = value.get("choices")
        if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
            return False
        if value.get("object") != "text_completion":
            return any("delta" in choice for choice in choices)
        # A completion's chunk looks like a whole one, but is unfinished or ends one that was.
        is_unfinished = (choice.get("finish_reason", "") is None for choice in choices)
        is_continued = ((value.get("id"), choice.get("index", 0)) in self._open for choice in choices)
        return not choices or any(is_unfinished) or any(is_continued)

    def add(self, chunk: Json, line: int | None) -> Iterator[Record]:
        """Yields the replies that `chunk` ends."""
        if _is_event(chunk):
            yield from self._add_event(chunk, line)
            return
        for choice in chunk["choices"]:
            identity = chunk.get("id"), choice.get("index", 0)
            delta = choice.get("delta") or {}
            reply = self._extend(identity, delta.get("content") or choice.get("text") or "", line)
            reply.token_ids += choice.get("token_ids") or []
            reply.has_other_output |= any(map(delta.get, ("reasoning", "reasoning_content", "tool_calls")))
            if choice.get("finish_reason"):
                yield self._close(identity)

    def unfinished(self) -> Iterator[Record]:
        return (self._close(identity) for identity in list(self._open))

    def _add_event(self, event: Json, line: int | None) -> Iterator[Record]:
        kind = event["type"]
        if kind in ("message_start", "response.created"):
            self._event_stream_id = (event.get("message") or event.get("response") or {}).get("id")
        identity = self._event_stream_id, 0
        if kind == "response.output_text.delta":
            self._extend(identity, event["delta"], line)
        elif kind == "content_block_delta":
            self._extend(identity, event["delta"].get("text", ""), line)
        elif kind in _LAST_EVENTS:
            self._extend(identity, "", line)
            yield self._close(identity)

    def _extend(self, identity: tuple[Any, int], piece: str, line: int | None) -> _Reply:
        if not isinstance(piece, str):
            raise TypeError
        reply = self._open[identity]
        reply.line = reply.line or line
        reply.pieces.append(piece)
        return reply

    def _close(self, identity: tuple[Any, int]) -> Record:
        reply = self._open.pop(identity)
        stream_id, choice = identity
        text = "".join(reply.pieces)
        content = without_reasoning(text) if text or reply.has_other_output else reply.token_ids
        document = Document(content) if content else DipmarkError("the reply has no text")
        return Record(self._source, document, reply.line, stream_id, choice or None)


def _is_event(value: Json) -> bool:
    kind = value.get("type")
    return isinstance(kind, str) and kind.startswith(("response.", *_MESSAGE_EVENTS))
