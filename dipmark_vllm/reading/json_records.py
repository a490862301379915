"""Records in JSON: plain ones with a field for the text, the chunks of streams, and any other value."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.decoding import refuse_secrets
from dipmark_vllm.reading.garbling import garbling
from dipmark_vllm.reading.json_strings import as_written, turns_in
from dipmark_vllm.reading.parts import part_records
from dipmark_vllm.reading.record import FieldNames, Record
from dipmark_vllm.reading.replies import Contents, Reply, contents_of
from dipmark_vllm.reading.streams import Streams

_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN must not reach our own JSON, as an id
_MOST_BRACKETS = 5_000_000  # an object of two characters takes thirty times that in memory
_LONGEST_REPLY = 200_000  # characters; a longer file of JSON is not something that a model wrote


class InvalidJson(DipmarkError):
    """The text may yet be prose."""


def parsed(text: str) -> Any:
    if len(text) > _MOST_BRACKETS and text.count("{") + text.count("[") > _MOST_BRACKETS:
        raise DipmarkError(f"it holds more than the limit of {_MOST_BRACKETS:,} objects and lists; split it")
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidJson(f"it is not valid JSON, and may be cut short; export it again: {error}") from None


class JsonRecords:
    """The records of one file."""

    def __init__(self, source: str, names: FieldNames) -> None:
        self._source = source
        self._names = names
        self._streams = Streams()
        self._has_known_shape = False

    def is_known(self, value: Any) -> bool:
        """Whether it is a record, a message or a chunk, and not just some JSON that a text begins with."""
        if not isinstance(value, dict):
            return False
        has_text = self._names.text in value or "token_ids" in value
        return has_text or self._streams.is_chunk(value) or len(turns_in(value)) > 1

    def of_line(self, value: Any, line: int) -> list[Record]:
        return self._records(value, self._source, line)

    def of_file(self, value: Any, text: str) -> Iterator[Record]:
        """`value` is all of `text`. If it has no shape that we know, a model may have written it whole."""
        records = self._records_in_file(value)
        if len(text) > _LONGEST_REPLY:
            yield from records
            return
        found = list(records)
        if not self._has_known_shape:
            refuse_secrets(text)
            yield Record(self._source, as_written(text))
        yield from (record for record in found if self._has_known_shape or record.part)

    def finish(self) -> Iterator[Record]:
        for label, choice in self._streams.unfinished(self._source):
            yield from self._of_contents(label, contents_of({"choices": [choice]}))

    def _records_in_file(self, value: Any) -> Iterator[Record]:
        is_one_chat = isinstance(value, list) and all(map(_is_turn, value))
        if not isinstance(value, list) or is_one_chat or not any(isinstance(item, dict) for item in value):
            yield from self._records(value, self._source, None)
            return
        for index, item in enumerate(value):
            yield from self._records(item, f"{self._source}[{index}]", None)

    def _records(self, value: Any, source: str, line: int | None) -> list[Record]:
        fields = value if isinstance(value, dict) else {}
        is_batch_line = self._names.id == "id" and "custom_id" in fields
        record_id = fields.get("custom_id" if is_batch_line else self._names.id)
        text = fields.get(self._names.text)
        if isinstance(text, str) and text and "type" not in fields:  # by far the commonest
            self._has_known_shape = True
            return [Record(source, Document(text, self._prompt(fields)), line, record_id, fields=fields)]

        label = Record(source, Document(""), line, record_id, fields=fields)
        try:
            return list(self._other_records(value, label))
        except DipmarkError as error:
            return [replace(label, text=error)]
        except RecursionError:
            return [replace(label, text=DipmarkError("it is nested too deeply to be read"))]

    def _other_records(self, value: Any, label: Record) -> Iterator[Record]:
        fields = value if isinstance(value, dict) else {}
        if self._streams.is_chunk(fields):
            self._has_known_shape = True
            for stream_label, choice in self._streams.add(fields, self._source, label.line):
                yield from self._of_contents(stream_label, contents_of({"choices": [choice]}))
            return

        # The text comes before the ids, as it is what a verdict will be about.
        text, token_ids = fields.get(self._names.text), fields.get("token_ids")
        has_only_ids = text is None and isinstance(token_ids, list)
        has_its_words_elsewhere = text == "" and len(turns_in(value)) > 1
        if has_only_ids or (isinstance(text, str) and not has_its_words_elsewhere):
            self._has_known_shape = True
            content = fields["token_ids" if has_only_ids else self._names.text]
            yield replace(label, text=Document(content, self._prompt(fields)))
            return

        contents = contents_of(value)
        self._has_known_shape |= contents.has_turns
        records = list(self._of_contents(label, contents))
        if not records and not (contents.has_turns or contents.pieces):
            raise DipmarkError(
                f"it has no `{self._names.text}`, no `token_ids` and no other prose "
                "(in a terminal: name the text's field with --text-field)"
            )
        yield from records or [replace(label, text=DipmarkError("it has too few words to be checked"))]

    def _of_contents(self, label: Record, contents: Contents) -> Iterator[Record]:
        spoken = [reply for reply in contents.replies if reply.content or reply.is_choice]
        for number, reply in enumerate(spoken):
            numbered = replace(label, choice=number) if reply.is_choice else replace(label, turn=number)
            yield from self._of_reply(numbered if len(spoken) > 1 else label, reply)
        silent = [reply for reply in contents.replies if not (reply.content or reply.is_choice)]
        yield from part_records(
            label, [*contents.pieces, *(each for reply in silent for each in reply.pieces)]
        )

    def _of_reply(self, label: Record, reply: Reply) -> Iterator[Record]:
        parts = list(part_records(label, reply.pieces))
        if reply.content:
            document = Document(reply.content, reply.prompt or self._prompt(label.fields))
            if isinstance(reply.content, str):
                document.formatting = as_written(reply.content).formatting
                document.warnings = list(garbling(reply.content))
            yield replace(label, text=document)
        elif not parts:
            yield replace(label, text=DipmarkError("the reply has no text"))
        yield from parts

    def _prompt(self, fields: Mapping[str, Any]) -> str | None:
        prompt = fields.get(self._names.prompt)
        return prompt if isinstance(prompt, str) and self._names.prompt != self._names.text else None


def _is_turn(value: Any) -> bool:
    """A message of a transcript, as opposed to a whole response that has a role too."""
    return (
        isinstance(value, dict) and "role" in value and "content" in value and value.get("type") != "message"
    )
