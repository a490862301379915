"""A document's source, one module a format, before the document library sees it.

Each module takes out and labels what is not the author's own, so the library cannot mix it into the body.
Each also gives the source's prose by a crude pass, against which `losses.missed` checks what was read.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.reading.record import Part

COMPOUND_SIGNATURE = b"\xd0\xcf\x11\xe0"

HIDDEN = Part("hidden text")
PICTURES = "The file has pictures, and any text in them was not read. A scan or a screenshot needs OCR first."
UNREAD_OBJECT = "An embedded file was not read. Save it as a file of its own, and check that."
LOCKED = "it is locked with a password; open it, save a copy without the password, and check that"

Run = tuple[Part | None, str]  # a stretch of text, and its part unless it is the author's own


@dataclass
class Source:
    body: bytes  # the file, with only the author's text left in it
    prose: str = ""
    pieces: list[tuple[Part, Document]] = field(default_factory=list)
    fragments: list[tuple[Part, str]] = field(default_factory=list)  # pieces that are still HTML
    notes: list[str] = field(default_factory=list)  # the author's, which the library would pass over
    embedded: list[tuple[str, bytes]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def label(self, part: Part, text: str) -> None:
        if paragraphs := list(filter(None, map(str.strip, text.splitlines()))):
            self.pieces.append((part, Document("\n\n".join(paragraphs))))

    def label_runs(self, runs: Iterable[Run]) -> None:
        for part, neighbours in groupby(runs, lambda run: run[0]):
            if part:
                self.label(part, "".join(text for _, text in neighbours))
