"""The documents that are zip archives: Office, OpenDocument and EPUB files."""

import re
from io import BytesIO
from pathlib import PurePosixPath
from zipfile import ZipFile

from lxml import etree

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.losses import without_tags
from dipmark_vllm.reading.sources import LOCKED, PICTURES, Source, office, opendocument, web
from dipmark_vllm.reading.sources.trees import Element, parse_xml

_MAX_UNPACKED_BYTES = 1 << 29
_PAGES = (".html", ".htm", ".xhtml")
_WHOLE_FILES = (*_PAGES, ".mht", ".mhtml", ".rtf", ".txt", ".doc", ".docx", ".docm", ".dotx", ".odt", ".pdf")
_EMBEDDED = re.compile(r"embeddings/.|^Object \d+$")
_SETTINGS = re.compile(
    r"docProps/|customXml/|glossary/|theme|stylesWithEffects|[sS]ettings|numbering|[fF]ontTable|"
    r"Layouts/|Masters/|^meta\.xml|\[Content_Types\]|^(?!xl/).*\.rels$"
)
_WITHOUT_WRITING = re.compile(r"META-INF/|[sS]tyles\.xml|xl/workbook|[aA]uthors\.xml|\.rels$")
_PICTURE = re.compile(r"media/|^Pictures/|\.(?:png|jpe?g)$")
_LARGE_PICTURE_BYTES = 15_000


def package_source(data: bytes) -> Source:
    package = ZipFile(BytesIO(data))
    if sum(entry.file_size for entry in package.infolist()) > _MAX_UNPACKED_BYTES:
        raise DipmarkError("it unpacks to more than the limit of 512 MiB; split it into smaller files")
    source = Source(data)
    is_book = "META-INF/container.xml" in package.namelist()
    markup: dict[str, bytes] = {}
    for entry in package.infolist():
        name = entry.filename
        if name.lower().endswith((".xml", ".rels", *(_PAGES if is_book else ()))):
            if is_book or not _SETTINGS.search(name):
                markup[name] = package.read(entry)
        elif _EMBEDDED.search(name) or name.lower().endswith(_WHOLE_FILES):
            from dipmark_vllm.reading.sources.compound import take_object

            take_object(PurePosixPath(name).name, package.read(entry), source)
        elif _PICTURE.search(name) and entry.file_size >= _LARGE_PICTURE_BYTES and "Thumbnails/" not in name:
            source.warnings.append(PICTURES)

    if b"encryption-data" in markup.get("META-INF/manifest.xml", b""):
        raise DipmarkError(LOCKED)
    if is_book:
        changed = _take_book_parts(markup, source)
    elif "content.xml" in markup:
        changed = opendocument.take_parts(markup, source)
    else:
        changed = office.take_parts(markup, source)
    if changed:
        markup |= {name: etree.tostring(root, encoding="utf-8") for name, root in changed.items()}
        source.body = _repacked(package, markup)
    writing = (page for name, page in markup.items() if not _WITHOUT_WRITING.search(name))
    source.prose = "\n".join(without_tags(page.decode(errors="replace")) for page in writing)
    return source


def _take_book_parts(markup: dict[str, bytes], source: Source) -> dict[str, Element]:
    pages = {name: parse_xml(page) for name, page in markup.items() if page and name.lower().endswith(_PAGES)}
    return {name: root for name, root in pages.items() if root is not None and web.take_parts(root, source)}


def _repacked(package: ZipFile, markup: dict[str, bytes]) -> bytes:
    file = BytesIO()
    with ZipFile(file, "w") as copy:
        for name in dict.fromkeys(package.namelist()):
            copy.writestr(name, markup[name] if name in markup else package.read(name))
    return file.getvalue()
