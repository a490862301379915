"""Every string in a JSON value, with where it stands. Known shapes only say whose turn it belongs to."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.detect.texts import Document

Json = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = {
    **dict.fromkeys(["assistant", "gpt", "model"], ASSISTANT),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["system", "developer"], "system"),
}
_ROLE_FIELDS = ("role", "sender", "from")
_TYPE_FIELDS = ("type", "content_type")
_LONGEST_NAME = 80
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])++')


class String(NamedTuple):
    text: str
    path: str  # from the top of the value, without indices or ids, as in "choices[].message.content"
    keys: tuple[str, ...]  # those between its turn and itself
    types: tuple[str, ...]  # what the objects on that way call themselves


@dataclass
class Turn:
    """A message, or a choice of a response. Strings that lie in neither have a turn without a role."""

    role: str | None  # "assistant", "user", "system", or whatever name the file gives
    fields: Json
    is_choice: bool = False
    strings: list[String] = field(default_factory=list)


def turns_in(value: Any) -> list[Turn]:
    """In the order of the file. The first has no role, and every string is in exactly one."""
    turns = [Turn(None, {})]
    _gather(value, String("", "", (), ()), turns[0], turns)
    return turns


def as_written(text: str) -> Document:
    """Text that may itself be JSON. A model wrote it either with its escapes or without, so both are read."""
    is_json = "\\" in text and text.lstrip().startswith(("{", "["))
    return Document(text, formatting=list(_unescaping(text)) if is_json else ())


def _unescaping(text: str) -> Iterator[Edit]:
    return ((*match.span(), json.loads(f'"{match[0]}"')) for match in _ESCAPES.finditer(text))


def _gather(value: Any, at: String, turn: Turn, turns: list[Turn], is_choice: bool = False) -> None:
    if isinstance(value, str):
        turn.strings.append(at._replace(text=value))
    elif isinstance(value, list):
        inside = at._replace(path=f"{at.path}[]")
        for item in value:
            if isinstance(item, str | list | dict):
                _gather(item, inside, turn, turns, is_choice=at.keys[-1:] == ("choices",))
    elif isinstance(value, dict):
        role = ASSISTANT if is_choice and _is_generated(value) else _role_of(value)
        if role is not None and role != turn.role:
            turn = Turn(role, value, is_choice)
            turns.append(turn)
            at = at._replace(keys=(), types=())
        _gather_fields(value, at, turn, turns)


def _gather_fields(fields: Json, at: String, turn: Turn, turns: list[Turn]) -> None:
    types = (*at.types, *(fields[name] for name in _TYPE_FIELDS if isinstance(fields.get(name), str)))
    for key, value in fields.items():
        repeats_the_text = key == "logprobs"
        if isinstance(value, str | list | dict) and not repeats_the_text:
            is_an_id = isinstance(value, dict) and value.get("id") == key
            path = f"{at.path}.{'*' if is_an_id else key[:_LONGEST_NAME]}".removeprefix(".")
            _gather(value, String("", path, (*at.keys, key), types), turn, turns)


def _is_generated(choice: Json) -> bool:
    """A quiz has choices too."""
    return any(name in choice for name in ("message", "text", "delta", "token_ids"))


def _role_of(fields: Json) -> str | None:
    author = fields.get("author")
    named = [*map(fields.get, _ROLE_FIELDS), author.get("role") if isinstance(author, dict) else None]
    role = next((name for name in named if isinstance(name, str) and name), None)
    is_a_message = any(name in fields for name in ("content", "text", "value", "parts", "tool_calls"))
    if role is not None and is_a_message:
        return _ROLES.get(role.casefold(), role[:_LONGEST_NAME])
    is_a_response = fields.get("object") == "response"
    is_anthropics = fields.get("type") == "message" and "content" in fields
    return ASSISTANT if is_a_response or is_anthropics else None
