"""Whose words the strings of a JSON value are.

What an assistant showed its reader is a reply. Every other string of prose is a part, and none is dropped.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.models import Prompt
from dipmark_vllm.reading.json_strings import ASSISTANT, Json, String, Turn, as_written, turns_in
from dipmark_vllm.reading.parts import Piece
from dipmark_vllm.reading.record import Part

# The fields in which a message holds its words, best first. Some exports fill two of them alike.
_WORD_FIELDS = ("content", "message", "output", "parts", "text", "value")
_REASONING = re.compile("reasoning|think|thought")
_TOOLS = re.compile(r"tool|function|arguments|\bcode\b")
_TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
# Two words, or a run of a script that has no spaces. Ids, hashes and base64 have neither.
_PROSE = re.compile(r"[^\W\d_][^\w\s]{0,3}\s[^\w\s]{0,3}[^\W\d_]|[^\x00-\u024f]{8}")
_LONGEST_PROMPT = 20_000  # characters of a chat's latest questions


@dataclass
class Reply:
    content: str | list[int]  # empty where the assistant showed nothing
    pieces: list[Piece]
    is_choice: bool
    prompt: Prompt | None = None


@dataclass
class Contents:
    replies: list[Reply] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)  # those that belong to no reply
    has_turns: bool = False


def contents_of(value: Any) -> Contents:
    outside, *turns = turns_in(value)
    contents = Contents(pieces=list(_pieces(outside.strings)), has_turns=bool(turns))
    asked = {"system": "", "user": ""}
    for turn in _distinct(turns):
        if turn.role == ASSISTANT:
            reply = _reply(turn)
            reply.prompt = Prompt(asked["user"], asked["system"]) if asked["user"] else None
            contents.replies.append(reply)
        elif turn.role in asked:
            words, others = _split(turn)
            asked[turn.role] = f"{asked[turn.role]}\n\n{words}".strip()[-_LONGEST_PROMPT:]
            contents.pieces += [(Part("prompt"), Document(words))] if words.strip() else []
            contents.pieces += _pieces(others)
        else:
            contents.pieces += _pieces(turn.strings, turn.role)
    return contents


def reply_in(choice: Json) -> Reply:
    return contents_of({"choices": [{"text": "", **choice}]}).replies[0]


def visible_text(choice: Json) -> str:
    content = reply_in(choice).content
    return content if isinstance(content, str) else ""


def has_reasoning(choice: Json) -> bool:
    return any(part.kind == "reasoning" for part, _ in reply_in(choice).pieces)


def _distinct(turns: list[Turn]) -> Iterator[Turn]:
    """An export may list each message twice, as a tree and as a list."""
    seen = set()
    for turn in turns:
        turn_id = turn.fields.get("id")
        if isinstance(turn_id, str):
            identity = turn_id, *(string.text for string in turn.strings)
            if identity in seen:
                continue
            seen.add(identity)
        yield turn


def _reply(turn: Turn) -> Reply:
    words, others = _split(turn)
    pieces = list(_pieces(others))
    has_separate_reasoning = any(part.kind == "reasoning" for part, _ in pieces)
    reasoning, shown = ("", words) if has_separate_reasoning else _split_reasoning(words)
    if reasoning:
        pieces.append((Part("reasoning"), Document(reasoning)))
    token_ids = turn.fields.get("token_ids")
    has_only_ids = isinstance(token_ids, list) and not words and not pieces
    return Reply(list(token_ids or ()) if has_only_ids else shown, pieces, turn.is_choice)


def _split(turn: Turn) -> tuple[str, list[String]]:
    """The words that a turn shows, and its other strings."""
    by_field: dict[str, list[String]] = defaultdict(list)
    others = []
    for string in turn.strings:
        is_shown = set(string.keys) <= set(_WORD_FIELDS) and _kind_of(string) is None
        if is_shown and string.text:
            by_field[string.keys[0]].append(string)
        else:
            others.append(string)
    words = ""
    for name in filter(by_field.__contains__, _WORD_FIELDS):
        joined = "".join(string.text for string in by_field[name])
        if not words:
            words = joined
        elif joined.strip() != words.strip():
            others += by_field[name]
    return words, others


def _split_reasoning(text: str) -> tuple[str, str]:
    """With no reasoning parser, reasoning opens the content. The chat template may have opened its tag."""
    for opening, closing in _TAGS.items():
        before, tag, after = text.partition(closing)
        opens_the_text = before.lstrip().startswith(opening)
        # A tag that a reply only mentions follows its opening twin, or stands inside a sentence.
        is_in_a_sentence = before[-1:] in " `'\"(" and not after.startswith("\n")
        closes_reasoning = bool(tag) and opening not in before and not is_in_a_sentence
        if opens_the_text or closes_reasoning:
            return before.lstrip().removeprefix(opening), after
    return "", text


def _kind_of(string: String) -> Part | None:
    names = " ".join((*string.keys, *string.types)).casefold()
    if _REASONING.search(names):
        return Part("reasoning")
    return Part("tool call") if _TOOLS.search(names) else None


def _pieces(strings: list[String], author: str | None = None) -> Iterator[Piece]:
    for string in strings:
        part = _kind_of(string)
        is_reasoning = part is not None and part.kind == "reasoning" and string.keys[-1] not in ("type", "id")
        if _PROSE.search(string.text) or (is_reasoning and string.text):
            yield part or Part("other text", author, string.path), as_written(string.text)
