"""One text to check, and where it came from. What cannot be read is a record too."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dipmark_vllm.detect.texts import Document, Pool
from dipmark_vllm.errors import DipmarkError

MAX_FILE_BYTES = 1 << 28  # of a document, a .json file, or one line
TOO_LARGE = "it is larger than the limit of 256 MiB for a document, a .json file or a line"


@dataclass(slots=True)
class Record:
    source: str
    text: Document | Pool | DipmarkError
    line: int | None = None
    id: Any = None
    choice: int | None = None
    turn: int | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # all that the record had, to group by

    def label(self) -> dict[str, Any]:
        if isinstance(self.text, Pool):
            return {"group": self.source, "members": len(self.text.members)}
        label = {
            "source": self.source,
            "line": self.line,
            "id": self.id,
            "choice": self.choice,
            "turn": self.turn,
        }
        return {name: value for name, value in label.items() if value is not None}

    def __str__(self) -> str:
        (_, source), *rest = self.label().items()
        return ", ".join([source, *(f"{name} {value}" for name, value in rest)])


@dataclass(frozen=True)
class FieldNames:
    """Which field of a JSON record, or which column of a table, holds what."""

    text: str = "text"
    id: str = "id"
    prompt: str = "prompt"
