"""Office files, PDFs and web pages. This runs in a process of its own: see `sandbox.py`.

`sources` takes out what is not the author's own, xberg reads the rest, and `losses` finds what neither read.
"""

import asyncio
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from io import BytesIO
from typing import Any
from zipfile import ZipFile

import xberg

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading import losses
from dipmark_vllm.reading.blocks import Block, compose
from dipmark_vllm.reading.extracted import Extracted
from dipmark_vllm.reading.garbling import garbling
from dipmark_vllm.reading.list_styles import mend_lists
from dipmark_vllm.reading.markdown import markdown_blocks
from dipmark_vllm.reading.pages import undo_pagination
from dipmark_vllm.reading.parts import Piece, joined
from dipmark_vllm.reading.quotations import has_own_writing
from dipmark_vllm.reading.record import DAMAGED, Part
from dipmark_vllm.reading.sources import Source
from dipmark_vllm.reading.sources.formats import source_of

_RUNNER = asyncio.Runner()  # one event loop for all files
_MARKS = {"bold": "**", "italic": "*", "code": "`"}
_AROUND_THE_ARTICLE = ["nav", "aside", "footer", "body > header", "[role=navigation]", "[role=complementary]"]
_SURROUNDINGS = re.compile(rb"<(nav|aside|footer|header)\b|\brole=", re.IGNORECASE)
_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[:;,.!?)])")
_SPREADSHEETS = ("spreadsheet", "ms-excel")
_FORMATTING_LOST = "The page's formatting was lost, which can hide a mark. Print it to PDF from a browser."


def extract(data: bytes, is_html: bool) -> Extracted:
    source = source_of(data, is_html)
    document = _parse(source.body, is_html)
    blocks = _page_blocks(document) if is_html else [*_blocks(document), *map(Block, source.notes)]
    if document.mime_type == "application/pdf":
        undo_pagination(blocks)
    if "opendocument.text" in document.mime_type:
        mend_lists(blocks, ZipFile(BytesIO(source.body)))
    if is_html:
        _mark_surroundings(blocks, source.body)
    own, pieces = _with_a_body(_composed(blocks), [*source.pieces, *_read_fragments(source)])
    text = str(own.content)

    missed = losses.missed(source.prose, [text, *(str(piece.content) for _, piece in pieces)])
    warnings = [*garbling(text), *source.warnings, *([losses.UNPLACED] if missed else [])]
    if is_html and any(warning.source == "output_format" for warning in document.processing_warnings):
        warnings.append(_FORMATTING_LOST)
    is_spreadsheet = any(name in document.mime_type for name in _SPREADSHEETS)
    sheets = [table.cells for table in document.tables] if is_spreadsheet else []
    return Extracted(
        text, list(own.formatting), list(dict.fromkeys(warnings)), sheets, pieces + missed, source.embedded
    )


def _composed(blocks: list[Block]) -> Document:
    text, formatting = compose(blocks)
    return Document(text, None, formatting)


def _read_fragments(source: Source) -> Iterator[Piece]:
    by_part: dict[Part, list[str]] = defaultdict(list)
    for part, fragment in source.fragments:
        by_part[part].append(fragment)
    for part, fragments in by_part.items():
        if blocks := _page_blocks(_parse("".join(fragments).encode(), is_html=True)):
            yield part, _composed(blocks)


def _with_a_body(own: Document, pieces: list[Piece]) -> tuple[Document, list[Piece]]:
    """If a page has no words of its own, what it quotes is its body."""
    quoted = [document for part, document in pieces if part.kind == "quotation"]
    if not quoted or has_own_writing(str(own.content)):
        return own, pieces
    others = [(part, document) for part, document in pieces if part.kind != "quotation"]
    return joined([own, *quoted] if own.content else quoted), others


def _parse(data: bytes, is_html: bool, without: list[str] | None = None) -> Any:
    # No cache and no OCR, so the text stays in memory and nothing is downloaded. Nothing is filtered out.
    settings = xberg.ExtractionConfig(
        use_cache=False,
        disable_ocr=True,
        enable_quality_processing=False,
        output_format="markdown",
        include_document_structure=not is_html,
        max_archive_depth=0,
        content_filter=xberg.ContentFilterConfig(
            include_headers=True, include_footers=True, include_footnotes=True, strip_repeating_text=False
        ),
        pdf_options=xberg.PdfConfig(extract_annotations=False, extract_tables=False),
        html_options=_page_options(without or []) if is_html else None,
        security_limits=xberg.SecurityLimits(max_compression_ratio=1000, max_table_cells=5_000_000),
    )
    given = xberg.ExtractInput(kind="bytes", bytes=data, mime_type="text/html" if is_html else None)
    outcome = _RUNNER.run(xberg.extract(given, settings))
    if not outcome.results:
        raise DipmarkError(DAMAGED)
    return outcome.results[0]


def _page_options(without: list[str]) -> Any:
    return xberg.ConversionOptions(
        extract_metadata=False,
        preprocessing=xberg.PreprocessingOptions(enabled=False),
        exclude_selectors=["title", *without],
        escape_asterisks=True,
        escape_underscores=True,
        escape_misc=True,
        newline_style="backslash",
        highlight_style="none",
        skip_images=True,
    )


def _mark_surroundings(blocks: list[Block], page: bytes) -> None:
    if _SURROUNDINGS.search(page):
        article = Counter(block.text for block in _page_blocks(_parse(page, True, _AROUND_THE_ARTICLE)))
        for block in blocks:
            block.is_furniture = article[block.text] <= 0
            article[block.text] -= 1


def _page_blocks(document: Any) -> list[Block]:
    return [block for block in markdown_blocks(document.content) if block.text.strip()]


def _blocks(document: Any) -> Iterator[Block]:
    nodes = document.document.nodes if document.document else []
    contents = [json.loads(str(node.content)) for node in nodes]
    items_so_far: Counter[int] = Counter()  # by list
    for node, content in zip(nodes, contents, strict=True):
        kind = content["node_type"]
        if kind == "table":
            yield from _rows(content["grid"], node.page)
            continue
        text = _text_of(content)
        if not text.strip():
            continue
        block = Block(text, page=node.page, edits=list(_emphasis(text, node.annotations)))
        if kind in ("heading", "title"):
            block.kind, block.level, block.edits = "heading", content.get("level", 1), []
        elif kind == "code":
            block.kind = "code"
        elif kind == "list_item" and node.parent is not None:
            items_so_far[node.parent] += 1
            counted = f"{items_so_far[node.parent]}." if contents[node.parent].get("ordered") else "-"
            block.kind, block.marker = "item", (node.attributes or {}).get("list_marker", counted)
        yield block


def _text_of(content: dict[str, Any]) -> str:
    if content["node_type"] == "definition_item":
        return f"{content['term']}: {content['definition']}"
    return content.get("text") or content.get("content") or ""


def _rows(grid: dict[str, Any], page: int | None) -> Iterator[Block]:
    rows: dict[int, list[str]] = {}
    for cell in grid["cells"]:
        if cell["content"].strip():
            rows.setdefault(cell["row"], []).append(cell["content"])
    return (Block(" | ".join(cells), "row", page=page) for cells in rows.values())


def _emphasis(text: str, annotations: list[Any]) -> Iterator[Edit]:
    """The annotations count bytes of UTF-8, and the edits count characters."""
    marked = [(each, _MARKS.get(json.loads(str(each.kind))["annotation_type"])) for each in annotations]
    encoded = text.encode()
    characters, counted_bytes, counted = {}, 0, 0
    for edge in sorted({edge for each, _ in marked for edge in (each.start, each.end)}):
        counted += len(encoded[counted_bytes:edge].decode(errors="ignore"))
        characters[edge], counted_bytes = counted, edge

    for annotation, mark in marked:
        start, end = characters[annotation.start], characters[annotation.end]
        words = text[start:end]
        if mark and words.strip():
            start, end = start + len(words) - len(words.lstrip()), start + len(words.rstrip())
            yield start, start, mark
            # A PDF's reader takes the change of font for a space.
            yield end, end + bool(_SPACE_BEFORE_PUNCTUATION.match(text, end)), mark
