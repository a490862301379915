"""Comments, deleted text and hidden text in .odt, .odp and .ods."""

import re

from dipmark_vllm.reading.record import Part, PartKind
from dipmark_vllm.reading.sources import HIDDEN, Source
from dipmark_vllm.reading.sources.trees import (
    Element,
    attributes_of,
    labelled,
    name_of,
    parse_xml,
    remove,
    text_of,
)

_SIGNED: dict[str, PartKind] = {"annotation": "comment", "deletion": "deleted text"}
_SIGNATURE = ("{*}creator", "{*}date", "{*}creator-initials", "{*}sender-initials", "{*}date-string")
_HIDING = {("display", "none"), ("display", "false"), ("visibility", "hidden"), ("is-hidden", "true")}
# Most files have none of these, and so need no parsing.
_PART_SIGN = re.compile(rb":(?:annotation|deletion)\b")
_HIDING_SIGN = re.compile(rb"""(?:text|table):display=["'](?:none|false)|:visibility=["']hidden|:is-hidden""")


def take_parts(markup: dict[str, bytes], source: Source) -> dict[str, Element]:
    """Returns the files that were changed."""
    content, styles = markup["content.xml"], markup.get("styles.xml", b"<none/>")
    if not (_PART_SIGN.search(content) or _HIDING_SIGN.search(content) or _HIDING_SIGN.search(styles)):
        return {}
    root = parse_xml(content)
    hidden_styles = _hidden_styles([*parse_xml(styles).iter("{*}style"), *root.iter("{*}style")])
    for part, element in labelled(root.find("{*}body"), lambda element: _part_of(element, hidden_styles)):
        for signature in list(element.iter(*_SIGNATURE)):
            remove(signature)
        source.label(part, attributes_of(element).get("string-value") or text_of(element))
    return {"content.xml": root}


def _part_of(element: Element, hidden_styles: set[str]) -> Part | None:
    if kind := _SIGNED.get(name_of(element)):
        return Part(kind, element.findtext(".//{*}creator") or None)
    is_hidden = _hides(element) or attributes_of(element).get("style-name") in hidden_styles
    return HIDDEN if is_hidden else None


def _hides(element: Element) -> bool:
    return not _HIDING.isdisjoint(attributes_of(element).items())


def _hidden_styles(styles: list[Element]) -> set[str]:
    """A style comes after the one that it is based on."""
    hidden = set()
    for style in styles:
        said = attributes_of(style)
        is_shown = any(attributes_of(each).get("display") == "true" for each in style)
        if any(map(_hides, style)) or (said.get("parent-style-name") in hidden and not is_shown):
            hidden.add(said.get("name", ""))
    return hidden
