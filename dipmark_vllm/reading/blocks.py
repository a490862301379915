"""A document's blocks as one text, with the edits that turn it back into a chat's Markdown.

The text has every word of the document. The edits restore bold, headings and list spacing, and leave out what
surrounded the writing: running heads, line numbers, a page's menus.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dipmark_vllm.detect.rewriting import Edit

_TYPED_MARKER = re.compile(r"\A\s*(?:(\d{1,3}[.)])|[-*+•◦▪–])\s+")
_LOOSE_ITEM_LENGTH = 70  # models put a blank line between numbered items that are this long, on average


@dataclass
class Block:
    text: str
    kind: Literal["paragraph", "heading", "item", "code", "row"] = "paragraph"
    level: int = 0  # of a heading
    marker: str = ""  # an item's number or bullet
    page: int | None = None
    edits: list[Edit] = field(default_factory=list)  # within `text`, such as the stars around bold words
    is_furniture: bool = False
    joint: str | None = None  # what joins it to a block that broke off in mid-sentence

    @property
    def is_listed(self) -> bool:
        return self.kind == "item" or (
            self.kind == "paragraph" and _TYPED_MARKER.match(self.text) is not None
        )

    @property
    def is_numbered(self) -> bool:
        return self.is_listed and (self.marker or self.text.lstrip())[:1].isdigit()


def compose(blocks: Sequence[Block]) -> tuple[str, list[Edit]]:
    pieces: list[str] = []
    starts = []
    length = 0
    for before, block in zip([None, *blocks], blocks, strict=False):
        lead = _plain_gap(before, block) + (f"{block.marker} " if block.marker else "")
        starts.append(length + len(lead))
        length = starts[-1] + len(block.text)
        pieces += lead, block.text
    text = "".join(pieces)
    edits = _formatting(blocks, starts, len(text))
    return text, [(start, end, new) for start, end, new in edits if text[start:end] != new]


def _plain_gap(before: Block | None, block: Block) -> str:
    if before is None:
        return ""
    is_one_list = before.is_listed and block.is_listed
    return "\n" if is_one_list or before.kind == block.kind == "row" else "\n\n"


def _formatting(blocks: Sequence[Block], starts: list[int], length: int) -> Iterator[Edit]:
    is_loose = _has_long_items([block for block in blocks if not block.is_furniture])
    before: Block | None = None  # the block in which the last sentence began
    written = 0
    for block, start in zip(blocks, starts, strict=True):
        if block.is_furniture:
            continue
        closing = "\n```" if before is not None and before.kind == "code" else ""
        lead = block.joint
        if lead is None:
            lead = _markdown_gap(before, block, is_loose) + _markdown_prefix(block)
        yield written, start, closing + lead
        yield from ((start + first, start + end, new) for first, end, new in _inner_edits(block))
        written = start + len(block.text)
        before = block if block.joint is None else before
    yield written, length, "\n```" if before is not None and before.kind == "code" else ""


def _has_long_items(blocks: Sequence[Block]) -> bool:
    items = length = 0
    is_in_item = False
    for block in blocks:
        if block.joint is None:
            is_in_item = block.is_numbered
            items += is_in_item
        length += len(block.text) if is_in_item else 0
    return length > _LOOSE_ITEM_LENGTH * items


def _markdown_gap(before: Block | None, block: Block, is_loose: bool) -> str:
    if before is not None and before.is_listed and block.is_numbered and is_loose:
        return "\n\n"
    return _plain_gap(before, block)


def _markdown_prefix(block: Block) -> str:
    if block.kind == "heading":
        return "#" * block.level + " "
    if block.kind == "item":
        return f"{block.marker} " if block.is_numbered else "- "
    return "```\n" if block.kind == "code" else ""


def _inner_edits(block: Block) -> Iterator[Edit]:
    edits = list(block.edits)
    typed = _TYPED_MARKER.match(block.text) if block.kind == "paragraph" else None
    if typed and not typed[0].isascii():
        edits.append((0, typed.end(), "- "))
    done = 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        if start >= done:  # of two that overlap, the first stands
            yield start, end, new
            done = end
