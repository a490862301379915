"""Records in JSON: plain ones, saved responses, transcripts, and the chunks of streams."""

import json
from collections.abc import Iterator
from typing import Any

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading import replies
from dipmark_vllm.reading.record import FieldNames, Record
from dipmark_vllm.reading.replies import Json, Reply
from dipmark_vllm.reading.streams import Streams

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN must not reach our own JSON, as an id
_MISSHAPEN = (AttributeError, KeyError, TypeError)


class JsonRecords:
    """The records of one file."""

    def __init__(self, source: str, names: FieldNames) -> None:
        self._source = source
        self._names = names
        self._streams = Streams(source)

    def holds_records(self, text: str) -> bool:
        """Otherwise it is prose, even if it is JSON: a model may have written that."""
        try:
            value = _DECODER.decode(text) if text.lstrip().startswith(("{", "[")) else None
            first = value[0] if isinstance(value, list) and value else value
            return isinstance(first, dict) and self._is_record(replies.unwrapped(first))
        except (ValueError, RecursionError, *_MISSHAPEN):
            return False

    def parse(self, text: str, line: int | None) -> Iterator[Record]:
        """`text` is one line of the file, or all of it."""
        try:
            value = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            yield Record(self._source, DipmarkError(f"it is not valid JSON: {error}"), line)
            return
        if isinstance(value, list) and value and all(map(replies.is_turn, value)):
            value = {"messages": value}
        if isinstance(value, list) and line is None:
            for index, item in enumerate(value):
                yield from self._records(item, f"{self._source}[{index}]", line)
        else:
            yield from self._records(value, self._source, line)

    def finish(self) -> Iterator[Record]:
        return self._streams.unfinished()

    def _is_record(self, value: Json) -> bool:
        has_text = self._names.text in value or "token_ids" in value
        is_chat = replies.is_turn(value) or replies.turns_of(value) is not None
        return has_text or is_chat or replies.is_response(value) or self._streams.is_chunk(value)

    def _records(self, value: Any, source: str, line: int | None) -> list[Record]:
        fields = value if isinstance(value, dict) else {}
        is_batch_line = self._names.id == "id" and "custom_id" in fields
        record_id = fields.get("custom_id" if is_batch_line else self._names.id)
        text = fields.get(self._names.text)
        if isinstance(text, str) and "type" not in fields:  # by far the commonest
            return [Record(source, Document(text, self._prompt(fields)), line, record_id, fields=fields)]
        try:
            if self._streams.is_chunk(fields):
                return list(self._streams.add(fields, line))
            found, numbered_as = self._replies(replies.unwrapped(fields))
        except DipmarkError as error:
            return [Record(source, error, line, record_id)]
        except _MISSHAPEN:
            return [
                Record(
                    source, DipmarkError("it is not shaped like an API response or a chat"), line, record_id
                )
            ]

        records = []
        for number, reply in enumerate(found):
            document = Document(reply.content, reply.prompt or self._prompt(fields))
            is_empty = numbered_as is not None and not reply.content
            record = Record(
                source, DipmarkError("the reply has no text") if is_empty else document, line, record_id
            )
            record.fields = fields
            if numbered_as and len(found) > 1:
                setattr(record, numbered_as, number)
            records.append(record)
        return records

    def _replies(self, fields: Json) -> tuple[list[Reply], str | None]:
        """The record's texts, and the part of their label that tells them apart."""
        text, ids = fields.get(self._names.text), fields.get("token_ids")
        if isinstance(text, str):  # before ids, as the text is what a verdict will be about
            return [Reply(text)], None
        if text is None and isinstance(ids, list):
            return [Reply(ids)], None
        if replies.is_response(fields):
            return replies.response_replies(fields), "choice"
        turns = [fields] if replies.is_turn(fields) else replies.turns_of(fields)
        if turns is None:
            raise DipmarkError(
                f"it has no string `{self._names.text}` and no list `token_ids`, and is not an API "
                "response or a chat; name the field with --text-field"
            )
        if found := list(replies.chat_replies(turns)):
            return found, "turn"
        raise DipmarkError("it has no assistant's turn with any text")

    def _prompt(self, fields: Json) -> str | None:
        prompt = fields.get(self._names.prompt)
        return prompt if isinstance(prompt, str) and self._names.prompt != self._names.text else None
