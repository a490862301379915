"""One text to check, and where it came from. What cannot be read is a record too."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, AnyStr, Literal, NamedTuple, Self

from dipmark_vllm.detect.exclusion import Exclusion
from dipmark_vllm.detect.texts import Document, Pool
from dipmark_vllm.errors import DipmarkError

MAX_FILE_BYTES = 1 << 28  # of a document, a .json file, or one line
TOO_LARGE = "it is larger than the limit of 256 MiB for a document, a .json file or a line; split it"
DAMAGED = "it is damaged or cut short; ask for a new copy"


PartKind = Literal[
    "comment", "deleted text", "hidden text", "quotation", "prompt", "reasoning", "tool call", "other text"
]


class Part(NamedTuple):
    """What a text is, where it is not its file's author's own."""

    kind: PartKind
    author: str | None = None  # as the file names them
    place: str | None = None  # such as a path in JSON

    def __str__(self) -> str:
        whose = "from" if self.kind == "quotation" else "by"
        words = [self.kind, self.author and f"{whose} {self.author}", self.place and f"at {self.place}"]
        return " ".join(filter(None, words))


@dataclass(slots=True)
class Record:
    source: str
    text: Document | Pool | DipmarkError
    line: int | None = None
    id: Any = None
    choice: int | None = None
    turn: int | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # all that the record had, to group by
    part: Part | None = None  # None for the author's own text
    digests: tuple[str, ...] = ()  # the SHA-256 of each member or attachment that it lies in, outermost first
    members: Sequence["Record"] = ()  # of a group, in the order of its pool

    @property
    def file(self) -> str:
        """What it shares with every other text of its file, or of its record in a file of many."""
        return repr((self.source, self.line, self.id))

    def given(self, prompt: str | None, exclusion: Exclusion | None) -> Self:
        """Itself, with what the user has said of every text."""
        if isinstance(self.text, Document):
            self.text.prompt = self.text.prompt or prompt
        for member in self.text.members if isinstance(self.text, Pool) else [self.text]:
            if isinstance(member, Document):
                member.excluded = exclusion
        return self

    def label(self) -> dict[str, Any]:
        if isinstance(self.text, Pool):
            label = {"group": self.source, "members": len(self.text.members)}
        else:
            label = {
                "source": self.source,
                "line": self.line,
                "id": self.id,
                "choice": self.choice,
                "turn": self.turn,
            }
        label["part"] = self.part and str(self.part)
        return {name: value for name, value in label.items() if value is not None}

    def __str__(self) -> str:
        (_, source), *rest = self.label().items()
        return ", ".join([source, *(value if name == "part" else f"{name} {value}" for name, value in rest)])


@dataclass(frozen=True)
class FieldNames:
    """Which field of a JSON record, or which column of a table, holds what."""

    text: str = "text"
    id: str = "id"
    prompt: str = "prompt"


Format = Literal["auto", "text", "jsonl", "json", "csv", "docx", "pdf", "html"]


@dataclass(frozen=True)
class ReadingOptions:
    format: Format = "auto"
    names: FieldNames = field(default_factory=FieldNames)
    encoding: str | None = None


def limited(data: AnyStr) -> AnyStr:
    if len(data) > MAX_FILE_BYTES:
        raise DipmarkError(TOO_LARGE)
    return data
