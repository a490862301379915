"""What kind of file some bytes are.

The bytes decide before the suffix does, which may be missing or wrong.
"""

import json
import re
from pathlib import PurePath
from typing import Literal

from dipmark_vllm.errors import DipmarkError

Kind = Literal["auto", "text", "jsonl", "json", "csv", "stream", "html", "email", "zip", "document"]

HEAD_BYTES = 4096

_BY_SUFFIX: dict[str, Kind] = {
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    ".json": "json",
    **dict.fromkeys([".csv", ".tsv"], "csv"),
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    **dict.fromkeys([".eml", ".mhtml", ".mht"], "email"),
}
_DOCUMENT_SUFFIXES = (".pdf", ".docx", ".odt", ".pptx", ".xlsx")

_OCR = "run OCR on it first"
_UNPACK = "unpack it first, or pack it as .zip"
_EXPORT = "export it as .docx or PDF"
_DOWNLOAD = "it has no text of its own, so download the document that it points to"
_REFUSED_BYTES = {
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|mif|avif)": ("an image", _OCR),
    rb"AT&TFORM": ("a DjVu scan", _OCR),
    rb"ID3[\x02-\x04]|OggS\0|fLaC\0|RIFF....(WAVE|AVI )|\0...ftyp": ("sound or video", "transcribe it first"),
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": ("a compressed file", _UNPACK),
    rb"7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": ("a 7z, RAR or tar archive", _UNPACK),
    rb"PAR1[\0-\x1f]|SQLite format 3\0": ("a Parquet or SQLite file", "export it as CSV or JSON Lines"),
    rb"%!PS": ("PostScript", "convert it to PDF"),
    rb"\xffWPC": ("a WordPerfect document", _EXPORT),
    rb"L\0\0\0\x01\x14\x02\0|book\0\0\0\0mark": ("a shortcut", _DOWNLOAD),
}
_REFUSED_TEXT = {
    r"\[(InternetShortcut|Desktop Entry)\]": ("a shortcut", _DOWNLOAD),
    r'\{(?=.*"(doc_id|resource_id)":)(?=.*"(url|email|resource_key)":)': (
        "a Google Drive shortcut",
        _DOWNLOAD,
    ),
    r"<\?xml(?>.*?<plist).*<key>URL</key>": ("a shortcut", _DOWNLOAD),
    r"<\?xml.*<office:document\s": ("a flat OpenDocument file", "save it as .odt"),
    r"<\?xml.*<\?mso-application": ("an Office XML file", _EXPORT),
    r"(<\?xml.*)?<svg[\s>]": ("an SVG image", _EXPORT),
    r"<\?xml": ("XML", "convert it to text, or pass --format text"),
}

_BYTE_REFUSALS = {re.compile(rb"\A(?:%b)" % start, re.S): why for start, why in _REFUSED_BYTES.items()}
_TEXT_REFUSALS = {re.compile(rf"\A(?:{start})", re.S): why for start, why in _REFUSED_TEXT.items()}

# Possessive repeats and atomic groups give nothing back, so a file that nearly matches fails at once.
_DOCUMENT = re.compile(rb"%PDF-|\xd0\xcf\x11\xe0|\{\\rtf")
_HTML = re.compile(
    r"\A(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*<(!doctype html|html|head|body|meta)\b", re.I | re.S
)
_HTML_FRAGMENT = re.compile(
    r"\A<(p|div|article|main|section|table|h[1-6]|ol|ul|span)[\s>].*</\w", re.I | re.S
)
_HEADER_LINE = re.compile(r"\A(?:[A-Za-z][\w-]*:|From \S+ )")
_BLANK_LINE = re.compile(r"\n\r?\n")
_EMAIL_HEADER = re.compile(r"^(MIME-Version|Content-Type|Message-ID|Received|Return-Path):", re.I | re.M)
_EVENT = re.compile(r"\A(?:(?:id|event|retry)?:[^\r\n]*+\s++)*data: ?\{")


def kind_of(head: bytes, name: str) -> Kind:
    """The kind "auto" is text, which may yet hold JSON records. A kind that is not read is refused."""
    if head.startswith(b"PK\3\4") or head.startswith(b"PK\5\6"):
        return "zip"
    if _DOCUMENT.match(head):
        return "document"
    for signature, refusal in _BYTE_REFUSALS.items():
        if signature.match(head):
            raise _refusal(*refusal)

    text = head.decode(json.detect_encoding(head), "replace").lstrip()
    if _HTML.match(text):
        return "html"
    if _HEADER_LINE.match(text) and _EMAIL_HEADER.search(_BLANK_LINE.split(text)[0]):
        return "email"
    if _EVENT.match(text):
        return "stream"
    for pattern, refusal in _TEXT_REFUSALS.items():
        if pattern.match(text):
            raise _refusal(*refusal)

    suffix = PurePath(name).suffix.lower()
    if suffix in _DOCUMENT_SUFFIXES and b"%PDF-" in head:  # a PDF may have something before its signature
        return "document"
    return _BY_SUFFIX.get(suffix, "html" if _HTML_FRAGMENT.match(text) else "auto")


def document_suffix(name: str) -> bool:
    return PurePath(name).suffix.lower() in _DOCUMENT_SUFFIXES


def _refusal(what: str, remedy: str) -> DipmarkError:
    return DipmarkError(f"it is {what}, which is not read; {remedy}")
