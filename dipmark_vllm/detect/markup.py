"""Repairs for text that was stored inside something else: HTML, a program's comments, or raw tokens."""

import html
import re
from collections.abc import Iterable, Iterator

from tokenizers.decoders import ByteLevel

from dipmark_vllm.detect.rewriting import Edit

_ENTITY = re.compile(r"&(?:#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|[a-zA-Z]{2,8});")
_TAG = re.compile(r"<(/?)(p|div|br|h[1-6]|[ou]l|li|b|strong|i|em|code|span|a)(?:\s[^<>]*+|/)?>(\n*+)")
_INLINE = {"b": "**", "strong": "**", "i": "*", "em": "*", "code": "`", "span": "", "a": ""}

_COMMENT = re.compile(r"^[ \t]*+(#|//[/!]?|--|;;?|%|\*)(?: |$)", re.MULTILINE)
_COMMENT_AFTER_A_LINE = re.compile(r"\n[ \t]*+[#/;%*-]")  # far quicker to search for
_FEWEST_COMMENT_LINES = 3  # in a row; a heading in Markdown stands alone

_BYTE_LETTERS = re.compile("[\u00a1-\u0143]+")
_WORD_START = re.compile("\u2581")


def entities(text: str) -> Iterable[Edit]:
    if "&" not in text:
        return ()
    return ((*match.span(), html.unescape(match[0])) for match in _ENTITY.finditer(text))


def tags(text: str) -> Iterable[Edit]:
    """HTML becomes the Markdown that it was made from."""
    return _tag_edits(text) if "<" in text and ("</" in text or "<br" in text or "<p>" in text) else ()


def _tag_edits(text: str) -> Iterator[Edit]:
    number = None  # of the last item, in a numbered list
    line_ends, last_end = 2, 0  # that stand just before the tag; the start of the text needs none
    for match in _TAG.finditer(text):
        is_closing, name, after = match.groups()
        if name in ("ol", "ul"):
            number = 0 if name == "ol" and not is_closing else None
        if match.start() > last_end:
            line_ends = text.endswith("\n", 0, match.start()) + text.endswith("\n\n", 0, match.start())

        if name in _INLINE:
            written = _INLINE[name] + after
        elif name == "br":
            written = "\n"
        else:
            written = "\n" * max((1 if name == "li" else 2) - line_ends, 0)
        opens_an_item = name == "li" and not is_closing
        if opens_an_item:
            number = None if number is None else number + 1
            written += f"{number}. " if number else "- "
        elif name[0] == "h" and not is_closing:
            written += "#" * int(name[1]) + " "
        # An item's first paragraph goes on in the line of its number.
        line_ends = 2 if opens_an_item else 0 if written.strip() else line_ends + len(written)
        last_end = match.end()
        yield *match.span(), written


def comment_marks(text: str) -> Iterable[Edit]:
    """A star begins an item of a list, unless the text has a comment in the manner of C."""
    if not _COMMENT_AFTER_A_LINE.search(text):
        return ()
    has_starred_comments = "/*" in text
    marks = (match for match in _COMMENT.finditer(text) if has_starred_comments or match[1] != "*")
    runs = (run for run in _runs(text, marks) if len(run) >= _FEWEST_COMMENT_LINES)
    return ((*match.span(), "") for run in runs for match in run)


def _runs(text: str, marks: Iterable[re.Match[str]]) -> Iterator[list[re.Match[str]]]:
    """Lines in a row that begin with the same mark."""
    run: list[re.Match[str]] = []
    for match in marks:
        if run and (match[1] != run[-1][1] or text.count("\n", run[-1].start(), match.start()) > 1):
            yield run
            run = []
        run.append(match)
    yield run


def token_markers(text: str) -> Iterable[Edit]:
    """A server with the wrong decoder writes a tokenizer's own letter for each space. Maltese has Ġ too."""
    if text.isascii():
        return ()
    if "Ġ" in text and text.count("Ġ") > text.count(" "):
        decoder = ByteLevel()
        return ((*match.span(), decoder.decode([match[0]])) for match in _BYTE_LETTERS.finditer(text))
    if "\u2581" in text and text.count("\u2581") > text.count(" "):
        return ((*match.span(), " ") for match in _WORD_START.finditer(text))
    return ()
