"""Office files, PDFs and web pages, through xberg. It runs in a process of its own: see `sandbox.py`."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterator
from io import BytesIO
from typing import Any
from zipfile import ZipFile, is_zipfile

import xberg

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading import unread
from dipmark_vllm.reading.blocks import Block, compose
from dipmark_vllm.reading.extracted import Extracted
from dipmark_vllm.reading.markdown import markdown_blocks
from dipmark_vllm.reading.opendocument import mend_lists
from dipmark_vllm.reading.pages import undo_pagination

_MAX_UNPACKED_BYTES = 1 << 29
_MARKS = {"bold": "**", "italic": "*", "code": "`"}
_AROUND_THE_ARTICLE = ["nav", "aside", "footer", "body > header", "[role=navigation]", "[role=complementary]"]
_SURROUNDINGS = re.compile(rb"<(nav|aside|footer|header)\b|\brole=", re.IGNORECASE)
_SPACE_BEFORE_PUNCTUATION = re.compile(r" (?=[:;,.!?)])")
_SPREADSHEETS = ("spreadsheet", "ms-excel")


def extract(data: bytes, is_html: bool) -> Extracted:
    package = ZipFile(BytesIO(data)) if data.startswith(b"PK") and is_zipfile(BytesIO(data)) else None
    if package and sum(entry.file_size for entry in package.infolist()) > _MAX_UNPACKED_BYTES:
        raise DipmarkError("it unpacks to more than the limit of 512 MiB")
    document = _parse(data, is_html)
    blocks = _page_blocks(document) if is_html else list(_blocks(document))
    is_pdf = document.mime_type == "application/pdf"
    if is_pdf:
        undo_pagination(blocks)
    if package and "opendocument.text" in document.mime_type:
        mend_lists(blocks, package)
    if is_html:
        _mark_surroundings(blocks, data)
    text, formatting = compose(blocks)

    warnings = [*unread.garbling(text), *(unread.in_package(package, text) if package else ())]
    if is_pdf:
        pages_with_text = {block.page for block in blocks if not block.is_furniture}
        empty = [page for page in range(1, document.counts.pages + 1) if page not in pages_with_text]
        warnings += unread.in_pdf(data, empty if None not in pages_with_text else [])
    if is_html:
        warnings += unread.in_page(data, text)
    if is_html and any(warning.source == "output_format" for warning in document.processing_warnings):
        warnings.append(
            "The page's formatting was lost, which can hide a mark. Print it to PDF from a browser."
        )
    is_spreadsheet = any(name in document.mime_type for name in _SPREADSHEETS)
    sheets = [table.cells for table in document.tables] if is_spreadsheet else []
    return Extracted(text, formatting, list(dict.fromkeys(warnings)), sheets)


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
        pdf_options=xberg.PdfConfig(extract_annotations=True, extract_tables=False),
        html_options=xberg.ConversionOptions(
            extract_metadata=False,
            preprocessing=xberg.PreprocessingOptions(enabled=False),
            exclude_selectors=["title", *(without or [])],
            escape_asterisks=True,
            escape_underscores=True,
            escape_misc=True,
            newline_style="backslash",
            highlight_style="none",
            skip_images=True,
        ),
        security_limits=xberg.SecurityLimits(max_compression_ratio=1000, max_table_cells=5_000_000),
    )
    given = xberg.ExtractInput(kind="bytes", bytes=data, mime_type="text/html" if is_html else None)
    outcome = asyncio.run(xberg.extract(given, settings))
    if not outcome.results:
        raise DipmarkError(f"it is damaged or needs a password: {outcome.errors[0].message}")
    if "outlook" in outcome.results[0].mime_type:
        raise DipmarkError("it is an Outlook message, which is not read; save it as .eml")
    return outcome.results[0]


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
    for note in document.annotations or []:
        if note.content and "link" not in str(note.annotation_type):
            yield Block(note.content, page=note.page_number)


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
