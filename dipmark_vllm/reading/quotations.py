"""The one rule for quoted text, in an e-mail, a table's cell or a text file.

Lines after ">" and text inside <blockquote> are quotations. In an e-mail, so is all that follows the headers
of an earlier message. A text with no words of its own is not split: what it quotes is its body.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.detect.texts import Document
from dipmark_vllm.reading.parts import Piece, with_parts
from dipmark_vllm.reading.record import Part, Record

_LINE = re.compile(r"</?blockquote\b[^<>]*>|(?:[^\n<]++|<(?!/?blockquote\b[^<>]*>))++\n?|\n")
_MARKS = re.compile(r"\A {0,3}(?:(?:>|&gt;)(?![=\d]) ?)++")
_ANY_MARK = re.compile(r"^ {0,3}(?:>|&gt;)|<blockquote\b", re.MULTILINE)
_WROTE = re.compile(r"\b(?:wrote|writes|a écrit|escribió|ha scritto|napisał\(a\)|pisze) ?:\s*\Z")
_ADDRESS = re.compile(r"(?<![\w.+-])[\w.+-]++@[\w.-]++")
_END_OF_DATE = re.compile(r",|\d(?:\s?[AP]M\b)?")
_SENDER = re.compile(r"\A\**+(?:From|Von|De|Od|Da|Van|Från|Fra|От|发件人|差出人) ?[:：]\**+(.*)")
_EARLIER_HEADERS = re.compile(r"\A[^\n]*+\n(?:\n?\**+[^\W\d][\w -]{0,20}+[:：][^\n]*+\n){2}")
_DIVIDER = re.compile(r"\A-{3,}+ ?(?:Original|Forwarded) [Mm]essage ?-{3,}+\s*\Z")
_OWN_WORD = re.compile(r"[^\W_]")
_TAG = re.compile(r"<[^<>]*>")
_LONGEST_HEADING = 300  # characters, of a line that says who wrote
_LONGEST_NAME = 80

_UNSIGNED = Part("quotation")


class _Span(NamedTuple):
    start: int
    end: int
    part: Part | None


def with_quotations(record: Record, pieces: Sequence[Piece] = (), is_mail: bool = False) -> Iterable[Record]:
    """`record` without what it quotes, and then its parts: the quotations, and the `pieces` known so far."""
    document = record.text
    text = document.content if isinstance(document, Document) else None
    if not isinstance(document, Document) or not isinstance(text, str) or not (is_mail or _has_marks(text)):
        return with_parts(record, pieces) if pieces else (record,)

    spans = list(_marked_spans(text))
    if is_mail:
        has_marked_any = any(span.part for span in spans) or any(
            part.kind == "quotation" for part, _ in pieces
        )
        spans = list(_with_earlier_messages(text, spans, has_marked_any))
    own = [span for span in spans if span.part is None]
    if len(own) == len(spans) or not any(_is_own_writing(text[span.start : span.end]) for span in own):
        return with_parts(record, pieces)

    runs = groupby(spans, lambda span: span.part)
    quoted = [(part, _excerpt(document, list(run))) for part, run in runs if part]
    body = replace(_excerpt(document, own), warnings=document.warnings)
    return with_parts(replace(record, text=body), [*pieces, *quoted])


def has_own_writing(text: str) -> bool:
    return any(map(_is_own_writing, text.splitlines()))


def sender_in(line: str) -> str | None:
    """Whom it names, if it introduces a quotation."""
    return _name_in(line) if _is_attribution(line) else None


def _has_marks(text: str) -> bool:
    return (">" in text or ("&" in text and "&gt;" in text)) and _ANY_MARK.search(text) is not None


def _marked_spans(text: str) -> Iterator[_Span]:
    """A span for each line, without its marks. Only the outer level is by the person whom the text names."""
    author = None
    open_blockquotes = 0
    for match in _LINE.finditer(text):
        line = match[0]
        if line.startswith(("<blockquote", "</blockquote")) and line.endswith(">"):
            open_blockquotes = max(open_blockquotes + (-1 if line[1] == "/" else 1), 0)
            continue
        marks = found[0] if (found := _MARKS.match(line)) else ""
        depth = open_blockquotes + marks.count(">") + marks.count("&")
        if depth == 0 and _is_attribution(line):
            author = _name_in(line)
        part = None if depth == 0 else Part("quotation", author) if depth == 1 else _UNSIGNED
        yield _Span(match.start() + len(marks), match.end(), part)


def _with_earlier_messages(text: str, spans: list[_Span], has_marked_any: bool) -> Iterator[_Span]:
    """Outlook marks no lines. It appends the earlier message, under a few of its headers."""
    earlier = None
    for span in spans:
        line = text[span.start : span.end]
        if span.part is None:
            sender = _SENDER.match(line)
            if sender and _EARLIER_HEADERS.match(text[span.start : span.start + 3 * _LONGEST_HEADING]):
                earlier = Part("quotation", _name_in(sender[1]))
            elif _DIVIDER.match(line):
                earlier = _UNSIGNED
            elif not has_marked_any and line.startswith("On ") and _is_attribution(line):
                earlier = Part("quotation", _name_in(line))
        yield span._replace(part=span.part or earlier)


def _is_attribution(line: str) -> bool:
    return len(line) < _LONGEST_HEADING and _WROTE.search(line) is not None


def _is_own_writing(line: str) -> bool:
    return _OWN_WORD.search(_TAG.sub("", line)) is not None and not _is_attribution(line)


def _name_in(heading: str) -> str | None:
    if address := _ADDRESS.search(heading[:_LONGEST_HEADING]):
        return address[0][:_LONGEST_NAME]
    name = _END_OF_DATE.split(_WROTE.sub("", heading))[-1] if _is_attribution(heading) else heading
    return name.strip()[:_LONGEST_NAME] or None


def _excerpt(document: Document, spans: Sequence[_Span]) -> Document:
    """The spans end to end, with the formatting that lies inside them."""
    text, edits = str(document.content), document.formatting
    kept: list[Edit] = []
    length = 0
    for start, end in _stretches(spans):
        first = bisect_left(edits, (start,))
        last = bisect_left(edits, (end,)) if end < len(text) else len(edits)
        shift = length - start
        kept += ((at + shift, min(to, end) + shift, new) for at, to, new in edits[first:last])
        length += end - start
    return Document("".join(text[span.start : span.end] for span in spans), document.prompt, kept)


def _stretches(spans: Sequence[_Span]) -> list[list[int]]:
    stretches: list[list[int]] = []
    for start, end, _ in spans:
        if stretches and stretches[-1][1] == start:
            stretches[-1][1] = end
        else:
            stretches.append([start, end])
    return stretches
