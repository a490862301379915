"""A PDF's annotations and attachments, and its text as a second library sees it."""

import ctypes
import re
import zlib
from base64 import a85decode
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import pypdfium2
from pypdfium2 import raw

from dipmark_vllm.display import counted
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.record import Part
from dipmark_vllm.reading.sources import LOCKED, PICTURES, Source

_NOT_COMMENTS = (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_WIDGET)
_LINE_END_HYPHEN = dict.fromkeys([0x02, 0xFFFE])

_STREAM = re.compile(rb">>\s{0,8}stream\r?\n")
_DICTIONARY_BYTES = 2000
_PICTURE = re.compile(rb"/Subtype\s*/Image\b")
_SIZE = re.compile(rb"/(Width|Height)\s+(\d{1,9})")
_LARGE_PICTURE_PIXELS = 100_000  # logos and icons are smaller, and a paragraph's screenshot is not
_FONT = re.compile(rb"/Length1\b|/(?:Type1C|CIDFontType0C|OpenType)\b")
_CHUNK_BYTES = 1 << 14
_DAMAGED = "Part of the PDF is damaged, so some of its text may not have been read. Ask for a new copy."


def pdf_source(data: bytes) -> Source:
    source = Source(data, warnings=list(stream_warnings(data)))
    try:
        with closing(pypdfium2.PdfDocument(data)) as document:
            pages = [_read_page(page, source) for page in document]
            for file in map(document.get_attachment, range(document.count_attachments())):
                source.embedded.append((file.get_name(), bytes(file.get_data())))
    except pypdfium2.PdfiumError as error:
        if error.err_code == raw.FPDF_ERR_PASSWORD:
            raise DipmarkError(LOCKED) from None
        source.warnings.append(_DAMAGED)
        return source
    source.prose = "\n".join(pages).translate(_LINE_END_HYPHEN)
    if empty := [number for number, text in enumerate(pages, 1) if not any(map(str.isalpha, text))]:
        listed = ", ".join(map(str, empty[:10])) + (" and more" if len(empty) > 10 else "")
        source.warnings.append(
            f"No text could be read on {counted(len(empty), 'page')} ({listed}). A scan needs OCR first."
        )
    return source


def stream_warnings(data: bytes) -> Iterator[str]:
    """Both libraries pass over a picture or a damaged stream in silence."""
    is_encrypted = b"/Encrypt" in data
    end = 0
    while stream := _STREAM.search(data, end):
        before = data[max(stream.start() - _DICTIONARY_BYTES, end) : stream.start()]
        _, _, dictionary = before.rpartition(b" obj")
        end = data.find(b"endstream", stream.end()) % (len(data) + 1)  # or else the file's end
        if _PICTURE.search(dictionary):
            size = {name: int(pixels) for name, pixels in _SIZE.findall(dictionary)}
            if size.get(b"Width", 1000) * size.get(b"Height", 1000) >= _LARGE_PICTURE_PIXELS:
                yield PICTURES
            continue
        may_hold_text = b"/FlateDecode" in dictionary and not is_encrypted and not _FONT.search(dictionary)
        if may_hold_text and not _inflates(data[stream.end() : end], b"/ASCII85Decode" in dictionary):
            yield _DAMAGED


def _inflates(stream: bytes, is_ascii: bool) -> bool:
    inflater = zlib.decompressobj()
    try:
        packed = a85decode(stream.strip(), adobe=True) if is_ascii else stream
        for start in range(0, len(packed), _CHUNK_BYTES):
            if not inflater.eof:
                inflater.decompress(packed[start : start + _CHUNK_BYTES])
    except (zlib.error, ValueError):
        return False
    return inflater.eof or not packed.strip()


def _read_page(page: Any, source: Source) -> str:
    with closing(page):
        for number in range(raw.FPDFPage_GetAnnotCount(page)):
            annotation = raw.FPDFPage_GetAnnot(page, number)
            kind = raw.FPDFAnnot_GetSubtype(annotation)
            if kind == raw.FPDF_ANNOT_FILEATTACHMENT:
                file = pypdfium2.PdfAttachment(raw.FPDFAnnot_GetFileAttachment(annotation), page.pdf)
                source.embedded.append((file.get_name(), bytes(file.get_data())))
            if kind not in _NOT_COMMENTS:
                source.label(
                    Part("comment", _value(annotation, b"T") or None), _value(annotation, b"Contents")
                )
            raw.FPDFPage_CloseAnnot(annotation)
        return str(page.get_textpage().get_text_range())


def _value(annotation: Any, key: bytes) -> str:
    size = raw.FPDFAnnot_GetStringValue(annotation, key, None, 0)
    value = ctypes.create_string_buffer(size)
    raw.FPDFAnnot_GetStringValue(annotation, key, ctypes.cast(value, ctypes.POINTER(raw.FPDF_WCHAR)), size)
    return value.raw[:-2].decode("utf-16-le", "replace")
