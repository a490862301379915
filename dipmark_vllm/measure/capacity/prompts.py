"""The prompts to measure on: a file of the operator's, or a few built-in ones."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dipmark_vllm.errors import DipmarkError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
UNGROUPED = "all"

_LABELS = ("language", "group")
# The fields that shape a reply. A run sets the sampling, the length, the model and the mark itself.
_SENT_FIELDS = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format", "structured_outputs"),
    *("documents", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *(
        "reasoning_effort",
        "stop",
        "logit_bias",
        "presence_penalty",
        "frequency_penalty",
        "repetition_penalty",
    ),
)


@dataclass(frozen=True)
class Prompt:
    text: str  # empty for a request that has `messages`
    group: str = UNGROUPED
    fields: str = "{}"  # of the request, as JSON, so that equal prompts hash alike
    unsent: frozenset[str] = field(default=frozenset(), compare=False)

    def request(self) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": self.text}], **json.loads(self.fields)}


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DipmarkError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DipmarkError(f"Cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    return [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def read_prompts(path: Path = BUILT_IN) -> list[Prompt]:
    """One prompt a line: plain in a .txt file, and otherwise a JSON object."""
    lines = numbered_lines(path)
    if not lines:
        raise DipmarkError(f"{path} holds no prompts.")
    if path.suffix.lower() == ".txt":
        return [Prompt(line.strip()) for _, line in lines]
    return [_parse(line, f"{path}, line {number}") for number, line in lines]


def _parse(line: str, place: str) -> Prompt:
    try:
        prompt = _prompt_of(json.loads(line))
        (prompt.text + prompt.group + prompt.fields).encode()  # a lone surrogate cannot be sent
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise DipmarkError(
            f'{place}: expected one JSON object a line, such as {{"prompt": "Hello", "language": "en"}}, '
            'or a chat request with a list of "messages". Plain prompts, one a line, go in a .txt file.'
        ) from None
    return prompt


def _prompt_of(record: dict[str, Any]) -> Prompt:
    is_of_a_batch = isinstance(record.get("body"), dict)  # as in the input files of OpenAI's batches
    request = record["body"] if is_of_a_batch else record
    given = {name: value for name, value in request.items() if value is not None}
    if "messages" in given:
        text, is_valid = "", _is_a_chat(given["messages"])
    else:
        text = given.pop("prompt")
        is_valid = bool(text.strip())
    if not is_valid:
        raise ValueError
    labels = [str(record[name]).strip() for name in _LABELS if record.get(name) is not None]
    sent = {name: given[name] for name in _SENT_FIELDS if name in given}
    return Prompt(
        text,
        ", ".join(filter(None, labels)) or UNGROUPED,
        json.dumps(sent, ensure_ascii=False, allow_nan=False),
        frozenset(given) - {*sent, *_LABELS},
    )


def _is_a_chat(messages: Any) -> bool:
    return isinstance(messages, list) and bool(messages) and all(each.get("role") for each in messages)
