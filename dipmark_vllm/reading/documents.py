"""The running text of .docx, PDF and HTML files. The libraries come with the extra `documents`."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from typing import Any
from zipfile import ZipFile

from dipmark_vllm.detect.batch import MAX_LENGTH, TOO_LONG
from dipmark_vllm.errors import DipmarkError

_MAX_UNPACKED_BYTES = 1 << 29
_HTML_UNSEEN = {"head", "title", "script", "style", "template", "noscript"}
_HTML_BREAKS = dict.fromkeys(["br", "div", "li", "tr", "td", "th", "dt", "dd"], "\n") | dict.fromkeys(
    ["p", "pre", "blockquote", "section", "article", "table", "ul", "ol", *(f"h{n}" for n in range(1, 7))],
    "\n\n",
)
_HTML_SPACE = re.compile(r"[ \t\r\n\f]+")


def _docx(data: bytes) -> Iterator[str]:
    from docx import Document

    if sum(member.file_size for member in ZipFile(BytesIO(data)).infolist()) > _MAX_UNPACKED_BYTES:
        raise DipmarkError("it unpacks to more than 512 MiB")
    # By XPath, because `Document.paragraphs` leaves out tables, content controls and tracked insertions.
    body: Any = Document(BytesIO(data)).element.body
    for paragraph in body.xpath(".//w:p[not(ancestor::w:p)]"):
        if text := "".join(run.text for run in paragraph.xpath(".//w:r[not(ancestor::w:moveFrom)]")):
            yield text + "\n\n"


def _pdf(data: bytes) -> Iterator[str]:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)
    for page in PdfReader(BytesIO(data)).pages:
        # A PDF has no spaces as such, and the gaps of justified lines come out as several.
        yield re.sub(" +", " ", page.extract_text()).rstrip("\n") + "\n"


def _html(data: bytes) -> Iterator[str]:
    """Text as a browser lays it out: runs of space collapse outside <pre>, and blocks break lines."""
    from bs4 import BeautifulSoup, NavigableString, Tag

    gap = ""
    pending: list[tuple[Any, bool]] = [(BeautifulSoup(data, "html.parser"), False)]
    while pending:
        node, preformatted = pending.pop()
        if isinstance(node, Tag) and node.name not in _HTML_UNSEEN:
            line_break = (_HTML_BREAKS.get(node.name, ""), False)
            inside = [(child, preformatted or node.name == "pre") for child in reversed(node.contents)]
            pending += [line_break, *inside, line_break]
            if node.name == "br" and "\n" in gap:
                gap = "\n\n"
        elif type(node) is str:
            gap = max(gap, node, key=lambda space: space.count("\n"))
        elif type(node) is NavigableString:
            text = str(node) if preformatted else _HTML_SPACE.sub(" ", node)
            words = text if preformatted else text.strip(" ")
            if not preformatted and text.startswith(" "):
                gap = gap or " "
            if words:
                yield gap + words
                gap = " " if text.endswith(" ") and not preformatted else ""


READERS: dict[str, Callable[[bytes], Iterable[str]]] = {"docx": _docx, "pdf": _pdf, "html": _html}


def document_text(data: bytes, kind: str) -> str:
    parts, length = [], 0
    try:
        for part in READERS[kind](data):
            parts.append(part)
            if (length := length + len(part)) > MAX_LENGTH:
                raise DipmarkError(TOO_LONG)
    except ImportError:
        raise DipmarkError(f"reading {kind} needs dipmark-vllm with the extra `documents`") from None
    except DipmarkError:
        raise
    except Exception as error:  # a damaged file can raise anything, and must not stop its batch
        raise DipmarkError(f"it is damaged, encrypted or not {kind}: {error}") from None
    if not (text := "".join(parts).strip()):
        raise DipmarkError("it holds no text" + "; a scan needs OCR first" * (kind == "pdf"))
    return text
