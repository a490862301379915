"""What the formats that are XML or HTML have in common."""

from collections.abc import Callable, Iterator
from typing import Any

from lxml import etree

from dipmark_vllm.reading.losses import without_tags
from dipmark_vllm.reading.record import Part

Element = Any  # lxml has no types of its own


def parse_xml(data: bytes) -> Element:
    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, huge_tree=True, recover=True))


def name_of(element: Element) -> str:
    """Without its namespace, which differs between the versions of a format. A comment has no name."""
    return element.tag.rpartition("}")[2] if isinstance(element.tag, str) else ""


def attributes_of(element: Element) -> dict[str, str]:
    return {name.rpartition("}")[2]: value for name, value in element.items()}


def markup_of(element: Element) -> str:
    return str(etree.tostring(element, encoding="unicode", with_tail=False))


def text_of(element: Element) -> str:
    return without_tags(markup_of(element))


def labelled(root: Element, part_of: Callable[[Element], Part | None]) -> Iterator[tuple[Part, Element]]:
    """The elements that are parts, each after those inside it. Each is removed once it has been given."""
    found = [(part, element) for element in root.iterdescendants() if (part := part_of(element))]
    parts = {element: part for part, element in found}
    for _, element in list(etree.iterwalk(root, events=("end", "comment"))) if parts else ():
        part = parts.get(element)
        if part and part != _enclosing(element, parts):
            yield part, element
            remove(element)


def remove(element: Element) -> None:
    """The text that follows it stays."""
    parent, before = element.getparent(), element.getprevious()
    if element.tail and before is not None:
        before.tail = (before.tail or "") + element.tail
    elif element.tail:
        parent.text = (parent.text or "") + element.tail
    parent.remove(element)


def _enclosing(element: Element, parts: dict[Element, Part]) -> Part | None:
    return next((parts[outer] for outer in element.iterancestors() if outer in parts), None)
