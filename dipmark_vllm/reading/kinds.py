"""What kind of file some bytes are.

The bytes decide before the suffix does, which may be missing or wrong.
"""

import json
import re
from pathlib import PurePath
from typing import Literal

import puremagic

from dipmark_vllm.errors import DipmarkError

Kind = Literal[
    "auto",
    "text",
    "jsonl",
    "json",
    "csv",
    "stream",
    "calendar",
    "html",
    "email",
    "mailbox",
    "zip",
    "document",
]

HEAD_BYTES = 4096

_JSON_SUFFIXES: dict[str, Kind] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
_DOCUMENT_SUFFIXES = (".pdf", ".docx", ".odt", ".pptx", ".xlsx")

_EXPORT = "export it as .docx or PDF"
_DOWNLOAD = "it has no text of its own, so download the document that it points to"
_BINARY_REFUSALS = {  # by a word in the file's media type, or in the name of its format
    ("image/",): ("an image", "ask for the document itself, or turn it into text with OCR"),
    ("audio", "video"): ("sound or video", "transcribe it first"),
    ("compress", "archive"): ("an archive other than a zip", "unpack it first, or pack it as .zip"),
    ("database",): ("a database", "export it as CSV or JSON Lines"),
    ("shortcut",): ("a shortcut", _DOWNLOAD),
}
_SHORTEST_SIGNATURE = 3  # bytes; a text may well begin with "BM", as a bitmap does
_REFUSED_TEXT = {
    "%!PS": ("PostScript", "convert it to PDF"),
    r"\[(InternetShortcut|Desktop Entry)\]": ("a shortcut", _DOWNLOAD),
    r'\{(?=.*"(doc_id|resource_id)":)(?=.*"(url|email|resource_key)":)': (
        "a Google Drive shortcut",
        _DOWNLOAD,
    ),
    r"<\?xml(?>.*?<plist).*<key>URL</key>": ("a shortcut", _DOWNLOAD),
    r"<\?xml.*<office:document\s": ("a flat OpenDocument file", "save it as .odt"),
    r"<\?xml.*<\?mso-application": ("an Office XML file", _EXPORT),
    r"(<\?xml.*)?<svg[\s>]": ("an SVG image", _EXPORT),
    r"<\?xml": ("XML", f"{_EXPORT} (in a terminal: --format text reads it as it is)"),
}

_TEXT_REFUSALS = {re.compile(rf"\A(?:{start})", re.S): why for start, why in _REFUSED_TEXT.items()}

# Possessive repeats and atomic groups give nothing back, so a file that nearly matches fails at once.
_DOCUMENT = re.compile(rb"%PDF-|\xd0\xcf\x11\xe0|\{\\rtf")
_HTML = re.compile(
    r"\A(<\?xml[^>]*>\s*)?(?><!--.*?-->\s*)*<(!doctype html|html|head|body|meta)\b", re.I | re.S
)
_HTML_FRAGMENT = re.compile(
    r"\A<(p|div|article|main|section|table|h[1-6]|ol|ul|span)[\s>].*</\w", re.I | re.S
)
_TAG = re.compile(r"<[a-zA-Z!]")
_CONTROL = re.compile("[\0-\b\x0e-\x1a]")
_MAILBOX = re.compile(r"\AFrom \S++ (?>[^\n]*?\d:\d\d)[^\n]*+\n[A-Za-z][\w-]*+:")
_HEADER_LINE = re.compile(r"\A[A-Za-z][\w-]*:")
_ANY_MAIL_HEADER = re.compile(r"^(From|To|Subject|Date|X-[\w-]++|ARC-Seal):", re.I | re.M)
_BLANK_LINE = re.compile(r"\n\r?\n")
_EMAIL_HEADER = re.compile(r"^(MIME-Version|Content-Type|Message-ID|Received|Return-Path):", re.I | re.M)
_EVENT = re.compile(r"\A(?:(?:id|event|retry)?:[^\r\n]*+\s++)*data: ?\{")


def kind_of(head: bytes, name: str) -> Kind:
    """The kind "auto" is text, which may yet hold JSON records. A kind that is not read is refused."""
    if head.startswith(b"PK\3\4") or head.startswith(b"PK\5\6"):
        return "zip"
    if _DOCUMENT.match(head):
        return "document"

    suffix = PurePath(name).suffix.lower()
    if suffix in _DOCUMENT_SUFFIXES and b"%PDF-" in head:  # a PDF may have something before its signature
        return "document"
    encoding = json.detect_encoding(head)
    text = head.decode(encoding, "replace").lstrip()
    is_falsely_wide = not encoding.startswith("utf-8") and "\ufffd" in text[:-1]
    if is_falsely_wide or "\0" in text or ("\ufffd" in text[:-1] and _CONTROL.search(text)):
        _refuse_binary(head)
    return _kind_of_text(text, suffix)


def is_mailbox(text: str) -> bool:
    return _MAILBOX.match(text) is not None


def _kind_of_text(text: str, suffix: str) -> Kind:
    """A suffix counts only where the text could be what it says."""
    if _HTML.match(text):
        return "html"
    if is_mailbox(text):
        return "mailbox"
    headers = _BLANK_LINE.split(text)[0] if _HEADER_LINE.match(text) else ""
    is_named_mail = suffix in (".eml", ".mhtml", ".mht") and bool(_ANY_MAIL_HEADER.search(headers))
    if is_named_mail or _EMAIL_HEADER.search(headers):
        return "email"
    if text.startswith("BEGIN:VCALENDAR"):
        return "calendar"
    if _EVENT.match(text):
        return "stream"
    for pattern, refusal in _TEXT_REFUSALS.items():
        if pattern.match(text):
            raise _refusal(*refusal)

    if text.startswith(('{"', "{\n", "[{", "[\n")):
        return _JSON_SUFFIXES.get(suffix, "auto")
    if suffix in (".csv", ".tsv"):
        return "csv"
    if _HTML_FRAGMENT.match(text) or (suffix in (".html", ".htm", ".xhtml") and _TAG.search(text)):
        return "html"
    return _JSON_SUFFIXES.get(suffix, "auto")


def _refuse_binary(head: bytes) -> None:
    """By name, if the library knows the format. Otherwise it may be text with a stray control character."""
    try:
        found = puremagic.magic_string(head)[0]
    except (puremagic.PureError, ValueError):
        return
    if len(found.byte_match) < _SHORTEST_SIGNATURE or found.mime_type.startswith("text/"):
        return
    description = f"{found.mime_type} {found.name}".lower()
    known = (why for words, why in _BINARY_REFUSALS.items() if any(word in description for word in words))
    raise _refusal(*next(known, (f"a binary file ({found.name})", _EXPORT)))


def document_suffix(name: str) -> bool:
    return PurePath(name).suffix.lower() in _DOCUMENT_SUFFIXES


def _refusal(what: str, remedy: str) -> DipmarkError:
    return DipmarkError(f"it is {what}, which is not read; {remedy}")
