"""What the document library loses in an OpenDocument list: its bold words, and whether it has bullets."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, fromstring
from zipfile import ZipFile

from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.reading.blocks import Block

_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
_BOLD = "*[@{urn:oasis:names:tc:opendocument:xmlns:xsl-fo-compatible:1.0}font-weight='bold']"


def mend_lists(blocks: list[Block], package: ZipFile) -> None:
    try:
        content, styles = (fromstring(package.read(name)) for name in ("content.xml", "styles.xml"))
    except (KeyError, ParseError):
        return  # the words are all there, and only their formatting stays lost
    definitions = [each for part in (content, styles) for each in part.iterfind(f".//*[@{_STYLE}name]")]
    bold = {each.get(f"{_STYLE}name") for each in definitions if each.find(_BOLD) is not None}
    bulleted = {
        each.get(f"{_STYLE}name")
        for each in definitions
        if each.find(f"{_TEXT}list-level-style-bullet[@{_TEXT}level='1']") is not None
    }
    items = {
        "".join(paragraph.itertext()): (paragraph, each.get(f"{_TEXT}style-name") in bulleted)
        for each in content.iter(f"{_TEXT}list")
        for paragraph in each.iterfind(f"{_TEXT}list-item/{_TEXT}p")
    }
    for block in blocks:
        if block.kind == "item" and block.text in items:
            paragraph, has_bullet = items[block.text]
            block.edits = block.edits or list(_bold_edits(paragraph, bold))
            block.marker = "-" if has_bullet else block.marker


def _bold_edits(paragraph: Element, bold: set[str | None]) -> Iterator[Edit]:
    start = len(paragraph.text or "")
    for span in paragraph:
        end = start + sum(map(len, span.itertext()))
        if span.get(f"{_TEXT}style-name") in bold:
            yield start, start, "**"
            yield end, end, "**"
        start = end + len(span.tail or "")
