"""Signs that a document holds more than was read, or that what was read is not its text."""

import html
import re
from collections.abc import Iterator
from zipfile import ZipFile

from dipmark_vllm.display import counted

_WORD = re.compile(r"[^\W\d_]{3,}")
_FEWEST_UNREAD_WORDS = 12  # distinct ones in a part, for it to be worth a warning

_TEXT_PARTS = (".xml", ".html", ".htm", ".xhtml", ".mht", ".rtf", ".txt")
_PARTS_WITHOUT_WRITING = re.compile(
    r"docProps/|META-INF/|customXml/|glossary/|theme|[sS]tyles|[sS]ettings|numbering|[fF]ontTable|"
    r"Layouts/|Masters/|^meta\.xml|\[Content_Types\]"
)
_PART_NAMES = {"omment": "comments", "header": "a header", "footer": "a footer", "diagram": "a diagram"}
_EMBEDDED = re.compile(r"embeddings/.|^Object \d+$")
_PICTURES = re.compile(r"media/|^Pictures/")
_LARGE_PICTURE_BYTES = 15_000
_WORD_BREAK = re.compile(
    r"</(?:\w+:)?(?:p|h|h\d|li|td|div|si|c|v)>|<(?:\w+:)?(?:br|tab|s|line-break)\b[^<>]*>"
)
_TAG = re.compile(r"<[^<>]*>")
_NOT_SHOWN = re.compile(r"<((?:\w+:)?(?:delText|instrText|f|style|script))\b[^<>]*>[^<]*")

_PDF_PICTURE = re.compile(rb"/Subtype\s*/Image\b")
_PDF_SIZE = re.compile(rb"/(Width|Height)\s+(\d+)")
_PDF_DICTIONARY_BYTES = 2000  # on each side of the word that makes it a picture
_LARGE_PICTURE_PIXELS = 100_000  # logos and icons are smaller, and a paragraph's screenshot is not

_SCRIPT = re.compile(rb"<script\b([^<>]*)>((?:[^<]+|<(?!/script))*+)", re.IGNORECASE)
_FRAME = re.compile(rb"<iframe\b", re.IGNORECASE)
_IN_A_WORD = rb"[A-Za-z\x80-\xff',.]"
_PROSE = re.compile(rb"(?<!%b)(?:%b{1,40}+ ){25}" % (_IN_A_WORD, _IN_A_WORD))
_SPARSE_PAGE = 500  # characters

_UNMAPPED = re.compile("[?\ufffd\0-\b\x0e-\x1f\ue000-\uf8ff]")
_MOST_UNMAPPED = 0.08  # of the characters
# Few languages have any of these letters as a word.
_LONE_LETTER = re.compile(r"(?<!\S)[b-hj-np-tB-HJ-NP-T] (?=[a-z])")
_MOST_LONE_LETTERS = 0.04  # of the words
_RUN_TOGETHER = re.compile(r"[a-z]{30}")


def garbling(text: str) -> Iterator[str]:
    words = text.count(" ") + 1
    has_unmapped = len(_UNMAPPED.findall(text)) > max(_MOST_UNMAPPED * len(text), 20)
    is_spaced_out = len(_LONE_LETTER.findall(text)) > max(_MOST_LONE_LETTERS * words, 5)
    is_run_together = len(_RUN_TOGETHER.findall(text)) > max(words / 10, 3)
    if has_unmapped or is_spaced_out or is_run_together:
        yield (
            "The text came out garbled, which can hide a mark. Ask for the original file, or run OCR "
            "on this one."
        )


def in_package(archive: ZipFile, text: str) -> Iterator[str]:
    """For an Office or OpenDocument file: each part whose words are not in `text`."""
    read = set(_WORD.findall(text.lower()))
    pictures = 0
    for entry in archive.infolist():
        name = entry.filename
        if _PICTURES.search(name):
            pictures += entry.file_size >= _LARGE_PICTURE_BYTES
        elif _EMBEDDED.search(name):
            yield "An embedded file was not read. Save it as a file of its own, and check that."
        elif name.lower().endswith(_TEXT_PARTS) and not _PARTS_WITHOUT_WRITING.search(name):
            unread = _words_in(archive.read(entry).decode(errors="replace")) - read
            if len(unread) >= _FEWEST_UNREAD_WORDS:
                yield f"Some text in {_part_name(name)} was not read. Copy it out, and check it by itself."
    yield from _pictures(pictures)


def in_pdf(data: bytes, empty_pages: list[int]) -> Iterator[str]:
    if empty_pages:
        listed = ", ".join(map(str, empty_pages[:10])) + (" and more" if len(empty_pages) > 10 else "")
        yield (
            f"No text could be read on {counted(len(empty_pages), 'page')} ({listed}). A scan needs OCR "
            "first."
        )
    yield from _pictures(sum(_is_large(data, match.start()) for match in _PDF_PICTURE.finditer(data)))
    if b"/EmbeddedFile" in data:
        yield "A file that is attached to the PDF was not read."


def in_page(data: bytes, text: str) -> Iterator[str]:
    scripts = [code for attributes, code in _SCRIPT.findall(data) if b"ld+json" not in attributes]
    if (scripts and len(text) < _SPARSE_PAGE) or any(map(_PROSE.search, scripts)):
        yield "The page has scripts, which may show text that was not read. Print it to PDF from a browser."
    if _FRAME.search(data):
        yield "The page shows another page in a frame, which was not read."


def _words_in(markup: str) -> set[str]:
    shown = _TAG.sub("", _WORD_BREAK.sub(" ", _NOT_SHOWN.sub(" ", markup)))
    return set(_WORD.findall(html.unescape(shown).lower()))


def _part_name(name: str) -> str:
    if not name.endswith(".xml"):
        return "an embedded page"
    return next((known for fragment, known in _PART_NAMES.items() if fragment in name), f"its part {name}")


def _is_large(data: bytes, place: int) -> bool:
    earliest = max(place - _PDF_DICTIONARY_BYTES, 0)
    start = max(data.rfind(b" obj", earliest, place), earliest)
    dictionary = data[start : place + _PDF_DICTIONARY_BYTES].partition(b"stream")[0]
    size = {name: int(pixels) for name, pixels in _PDF_SIZE.findall(dictionary)}
    return size.get(b"Width", 1000) * size.get(b"Height", 1000) >= _LARGE_PICTURE_PIXELS


def _pictures(count: int) -> Iterator[str]:
    if count:
        yield (
            "The file has pictures, and any text in them was not read. A scan or a screenshot needs "
            "OCR first."
        )
