"""The prompts to measure on: a file of the operator's, or a few built-in ones."""

import json
from dataclasses import dataclass
from pathlib import Path

from dipmark_vllm.errors import DipmarkError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
UNGROUPED = "all"


@dataclass(frozen=True)
class Prompt:
    text: str
    group: str = UNGROUPED


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DipmarkError(f"Cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DipmarkError(f"Cannot read {path}: it is not UTF-8 text; save it as UTF-8") from None


def read_prompts(path: Path = BUILT_IN) -> list[Prompt]:
    """One prompt a line: plain in a .txt file, and otherwise a JSON object."""
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    if not lines:
        raise DipmarkError(f"{path} holds no prompts.")
    if path.suffix.lower() == ".txt":
        return [Prompt(line.strip()) for _, line in lines]
    return [_parse(line, f"{path}, line {number}") for number, line in lines]


def _parse(line: str, place: str) -> Prompt:
    try:
        record = json.loads(line)
        text = record["prompt"]
        labels = [str(record[name]).strip() for name in ("language", "group") if record.get(name) is not None]
        if not isinstance(text, str) or not "".join([text, *labels]).encode() or not text.strip():
            raise TypeError
    except (ValueError, TypeError, KeyError, RecursionError):
        raise DipmarkError(
            f'{place}: expected one JSON object a line, such as {{"prompt": "Hello", "language": "en"}}. '
            "Plain prompts, one a line, go in a .txt file."
        ) from None
    return Prompt(text, ", ".join(filter(None, labels)) or UNGROUPED)
