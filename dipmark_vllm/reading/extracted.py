"""What is read from a document, and its form in the pipe from the process that read it."""

from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from typing import Any, Self

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.detect.texts import Document
from dipmark_vllm.reading.parts import Piece
from dipmark_vllm.reading.record import Part


@dataclass
class Extracted:
    text: str  # the author's own
    formatting: list[Edit]
    warnings: list[str]
    sheets: list[list[list[str]]]  # of a spreadsheet: each one's rows
    pieces: list[Piece] = field(default_factory=list)  # comments, deleted text and the like
    embedded: list[tuple[str, bytes]] = field(default_factory=list)  # the files inside it, with their names

    def to_json(self) -> list[Any]:
        pieces = [(part, document.content, document.formatting) for part, document in self.pieces]
        embedded = [(name, b64encode(data).decode()) for name, data in self.embedded]
        return [self.text, self.formatting, self.warnings, self.sheets, pieces, embedded]

    @classmethod
    def from_json(cls, value: list[Any]) -> Self:
        text, formatting, warnings, sheets, pieces, embedded = value
        return cls(
            text,
            list(map(tuple, formatting)),
            warnings,
            sheets,
            [(Part(*part), Document(words, None, list(map(tuple, edits)))) for part, words, edits in pieces],
            [(name, b64decode(data)) for name, data in embedded],
        )
