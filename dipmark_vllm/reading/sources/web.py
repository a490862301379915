"""A web page or an e-mail in HTML: its comments, its hidden and deleted elements, and its quotations."""

import html
import re
from collections.abc import Iterator
from itertools import islice

from lxml import etree

from dipmark_vllm.reading.losses import without_tags
from dipmark_vllm.reading.quotations import sender_in
from dipmark_vllm.reading.record import Part
from dipmark_vllm.reading.sources import HIDDEN, Source
from dipmark_vllm.reading.sources.trees import Element, labelled, name_of

_BY_NAME = {
    "del": Part("deleted text"),
    "noscript": HIDDEN,
    "template": HIDDEN,
}
_WORD_COMMENT_CLASS = "msocomtxt"
_MOST_HEADING_PIECES = 8  # of text between tags, in a line that says who wrote

_TYPED_VALUES = etree.XPath("//input[not(@type) or @type='text']/@value")

_DEEPEST = 40  # elements inside one another; the document library gives up at about 60
_TOO_DEEP = etree.XPath(f"boolean({'/*' * _DEEPEST})")
_INLINE_WRAPPERS = ("font", "span", "a", "u", "small", "big")
_BLOCK_WRAPPERS = ("div", "section", "center", "table", "tbody", "tr", "td")

_HIDING = re.compile(r"(?<![\w-])(?:display\s*+:\s*+none|visibility\s*+:\s*+hidden)", re.IGNORECASE)
_STYLE_COMMENT = re.compile(r"/\*(?:[^*]+|\*(?!/))*+(?:\*/)?|<!--|-->")
_BRACE = re.compile(r"([{}])")

_SCRIPT = re.compile(r"<script\b([^<>]*)>((?:[^<]+|<(?!/script))*+)", re.IGNORECASE)
_FRAME = re.compile(r"<iframe\b", re.IGNORECASE)
_IN_A_WORD = r"[A-Za-z\x80-\U0010ffff',.]"
_PROSE = re.compile(rf"(?<!{_IN_A_WORD})(?:{_IN_A_WORD}{{1,40}}+ ){{25}}")
_SPARSE_PAGE = 500  # characters


def web_source(data: bytes) -> Source:
    page = data.decode(errors="replace")
    source = Source(data, without_tags(page))
    source.warnings += _shown_by_a_browser(page, source.prose)
    root = etree.fromstring(data, etree.HTMLParser(encoding="utf-8", huge_tree=True))
    if root is None:
        return source
    root.extend([*root.itersiblings(preceding=True), *root.itersiblings()])  # a browser shows these too
    source.prose += "".join(f"\n{value}" for value in _TYPED_VALUES(root))
    has_parts = take_parts(root, source)
    if is_too_deep := _TOO_DEEP(root):
        _flatten(root)
    if has_parts or is_too_deep:
        source.body = etree.tostring(root, method="html", encoding="utf-8")
    return source


def take_parts(root: Element, source: Source) -> bool:
    """Whether there were any."""
    hiding = {selector for style in root.iter("{*}style") for selector in _hiding_selectors(style.text or "")}
    has_parts = False
    for part, element in labelled(root, lambda element: _part_of(element, hiding)):
        has_parts = True
        if element.tag is etree.Comment:
            source.label(part, _comment_text(element))
        else:
            source.fragments.append((part, _contents(element)))
    return has_parts


def _part_of(element: Element, hiding: set[str]) -> Part | None:
    if element.tag is etree.Comment:
        return Part("comment")
    name = name_of(element)
    if name in ("", "head", "body"):  # a script shows a hidden body once the page has loaded
        return None
    classes = element.get("class", "").split()
    if name == "blockquote":
        return Part("quotation", _quoted_sender(element))
    if _WORD_COMMENT_CLASS in classes:
        return Part("comment")
    own = [f"#{element.get('id')}", *(f".{each}" for each in classes)] if hiding else []
    is_styled_away = any(selector in hiding or name + selector in hiding for selector in own)
    if is_styled_away or element.get("hidden") is not None or _HIDING.search(element.get("style", "")):
        return HIDDEN
    return _BY_NAME.get(name)


def _quoted_sender(quotation: Element) -> str | None:
    """The line that introduces it stands just before it, or is its first."""
    before = quotation.getprevious()
    headings = [quotation.getparent().text] if before is None else [before.tail, _own_line(before)]
    headings += map(_own_line, quotation[:1])
    return next(filter(None, (sender_in(heading) for heading in headings if heading)), None)


def _own_line(element: Element) -> str:
    is_text = name_of(element) not in ("", "blockquote")
    return "".join(islice(element.itertext(), _MOST_HEADING_PIECES)) if is_text else ""


def _flatten(root: Element) -> None:
    """Tags that were never closed nest without end. Those that only wrap their text can go."""
    for wrapper in root.iter(*_BLOCK_WRAPPERS):
        wrapper.text, text = None, wrapper.text
        wrapper.insert(0, opening := root.makeelement("p"))
        opening.tail = text
        wrapper.append(root.makeelement("p"))
    etree.strip_tags(root, *_INLINE_WRAPPERS, *_BLOCK_WRAPPERS)


def _hiding_selectors(style_sheet: str) -> Iterator[str]:
    """Of the rules that always hold, which those inside `@media` do not."""
    depth, selectors = 0, ""
    tokens = _BRACE.split(_STYLE_COMMENT.sub("", style_sheet))
    for text, brace in zip(tokens[::2], tokens[1::2], strict=False):
        if brace == "{":
            selectors = text
        elif depth == 1 and _HIDING.search(text):
            yield from map(str.strip, selectors.split(","))
        depth += 1 if brace == "{" else -1


def _comment_text(comment: Element) -> str:
    """An XML declaration is parsed as a comment, and Word keeps its settings in comments with a condition."""
    text = comment.text or ""
    is_settings = text.startswith("?") or (text.startswith("[if ") and "<xml>" in text)
    return "" if is_settings else without_tags(text.replace("\n", "<br>"))


def _contents(element: Element) -> str:
    inner = (etree.tostring(child, method="html", encoding="unicode") for child in element)
    text = html.escape(element.text or "") + "".join(inner)
    return f"<pre>{text}</pre>" if name_of(element) == "pre" else f"<div>{text}</div>"


def _shown_by_a_browser(page: str, prose: str) -> Iterator[str]:
    """No pass over the source can see these."""
    scripts = [code for attributes, code in _SCRIPT.findall(page) if "ld+json" not in attributes]
    if (scripts and len(prose) < _SPARSE_PAGE) or any(map(_PROSE.search, scripts)):
        yield "The page has scripts, which may show text that was not read. Print it to PDF from a browser."
    if _FRAME.search(page):
        yield "The page shows another page in a frame, which was not read."
