"""Blocks from Markdown, which is the form in which the document library gives a web page faithfully."""

from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.token import Token

from dipmark_vllm.reading.blocks import Block

_PARSER = MarkdownIt("commonmark", {"html": False, "maxNesting": 200}).enable(["table", "strikethrough"])
_EMPHASIS = {"strong_open": "**", "strong_close": "**", "em_open": "*", "em_close": "*"}


def markdown_blocks(markdown: str) -> Iterator[Block]:
    upcoming = Block("")  # what the tokens so far say of the next text
    cells: list[str] | None = None  # inside a table's row
    for token in _PARSER.parse(markdown):
        if token.type == "heading_open":
            upcoming = Block("", "heading", level=int(token.tag[1]))
        elif token.type == "list_item_open":
            upcoming = Block("", "item", marker=f"{token.info}." if token.info else "-")
        elif token.type in ("fence", "code_block"):
            yield Block(token.content.removesuffix("\n"), "code")
        elif token.type == "tr_open":
            cells = []
        elif token.type == "tr_close":
            yield Block(" | ".join(filter(None, cells or ())), "row")
            cells = None
        elif token.type == "inline":
            _fill(upcoming, token)
            if cells is None:
                yield upcoming
            else:
                cells.append(upcoming.text)
            upcoming = Block("")


def _fill(block: Block, inline: Token) -> None:
    pieces = []
    length = 0
    for token in inline.children or ():
        text = "\n" if token.type in ("softbreak", "hardbreak") else token.content
        if token.type in _EMPHASIS and block.kind != "heading":
            block.edits.append((length, length, _EMPHASIS[token.type]))
        elif token.type == "code_inline":
            block.edits += (length, length, "`"), (length + len(text), length + len(text), "`")
        pieces.append(text)
        length += len(text)
    block.text = "".join(pieces)
