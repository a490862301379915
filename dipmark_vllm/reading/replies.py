"""What a reader was shown of a saved API response or chat: the assistant's words, without its reasoning."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dipmark_vllm.models import Prompt

Json = dict[str, Any]

# With no reasoning parser, reasoning stays in the content. The chat template may have opened the tag.
_REASONING = re.compile(r"\A.*(?:</think>|\[/THINK\])|(?:<think>|\[THINK\]).*", re.DOTALL)
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_TURN_FIELDS = ("messages", "chat_messages", "conversations", "conversation")
_LONGEST_PROMPT = 20_000  # characters of a chat's latest questions


class Reply(NamedTuple):
    content: str | list[int]  # empty where there is none
    prompt: Prompt | None = None


def unwrapped(value: Json) -> Json:
    """The response inside a line of OpenAI's or Anthropic's batch output, or else `value`."""
    for outer, inner in (("response", "body"), ("result", "message")):
        wrapper = value.get(outer)
        if isinstance(wrapper, dict) and isinstance(wrapper.get(inner), dict):
            return wrapper[inner]
    return value


def is_response(value: Json) -> bool:
    return "choices" in value or value.get("object") == "response" or value.get("type") == "message"


def response_replies(response: Json) -> list[Reply]:
    """One for each choice. Its token ids stand in for a text that is missing."""
    if "choices" in response:
        return [Reply(_choice_content(choice)) for choice in response["choices"]] or [Reply("")]
    items = response.get("output", [response])
    return [Reply(without_reasoning("".join(_words(item) for item in items if item["type"] == "message")))]


def visible_text(choice: Json) -> str:
    return without_reasoning(_words(choice.get("message", choice)))


def has_reasoning(choice: Json) -> bool:
    message = choice.get("message", choice)
    is_inline = visible_text(choice) != _words(message)
    return is_inline or bool(message.get("reasoning") or message.get("reasoning_content"))


def without_reasoning(text: str) -> str:
    return _REASONING.sub("", text)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and "content" in value and not is_response(value)


def turns_of(chat: Json) -> list[Json] | None:
    """The messages of a transcript or of a chat's export. None where `chat` is neither."""
    if isinstance(chat.get("mapping"), dict):  # ChatGPT's export, in which every branch is kept
        return [node["message"] for node in chat["mapping"].values() if node.get("message")]
    return next((chat[name] for name in _TURN_FIELDS if isinstance(chat.get(name), list)), None)


def chat_replies(turns: Iterable[Json]) -> Iterator[Reply]:
    """Each assistant's turn that has words, with the system and user turns before it as its prompt."""
    asked = {"system": "", "user": ""}
    for turn in turns:
        role, words = _role(turn), _words(turn)
        if role in asked:
            asked[role] = f"{asked[role]}\n\n{words}".strip()[-_LONGEST_PROMPT:]
        elif role == "assistant" and (visible := without_reasoning(words)).strip():
            yield Reply(visible, Prompt(asked["user"], asked["system"]) if asked["user"] else None)


def _choice_content(choice: Json) -> str | list[int]:
    message = choice.get("message", choice)
    has_only_ids = not _words(message) and not has_reasoning(choice) and not message.get("tool_calls")
    return choice.get("token_ids") or "" if has_only_ids else visible_text(choice)


def _role(turn: Json) -> str:
    role = turn.get("role") or turn.get("sender") or turn.get("from") or turn.get("author", {}).get("role")
    return _ROLES.get(role, str(role))


def _words(message: Json) -> str:
    content = message.get("content") or message.get("text") or message.get("value") or ""
    if isinstance(content, str):
        return content
    if isinstance(content, dict):  # ChatGPT's export, whose reasoning has another content_type and no parts
        return "".join(part for part in content.get("parts", ()) if isinstance(part, str))
    return "".join(part["text"] for part in content if part["type"] in ("text", "input_text", "output_text"))
