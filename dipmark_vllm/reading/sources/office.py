"""Comments, deleted text and hidden text in .docx, .pptx and .xlsx."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from dipmark_vllm.reading.record import Part
from dipmark_vllm.reading.sources import HIDDEN, Run, Source
from dipmark_vllm.reading.sources.trees import (
    Element,
    attributes_of,
    labelled,
    name_of,
    parse_xml,
    remove,
    text_of,
)

_COMMENTS = ("comment", "cm", "reply", "threadedComment")
_PEOPLE_FILES = ("ppt/commentAuthors.xml", "ppt/authors.xml", "xl/persons/person.xml")
_ON, _OFF = ("1", "true", "on"), ("0", "false", "off")
# Most files have none of these, and so need no parsing.
_WORD_SIGN = re.compile(rb":(?:del|moveFrom|vanish|commentReference)\b")
_SLIDE_SIGN = re.compile(rb" (?:show|hidden)=")
_SHEETS = "xl/workbook.xml"


def take_parts(markup: dict[str, bytes], source: Source) -> dict[str, Element]:
    """Returns the files that were changed."""
    changed = {}
    hidden_styles = _hidden_styles(markup.get("word/styles.xml", b""))
    people = _people(markup)
    for name, data in markup.items():
        if not name.endswith(".xml") or not data or name.endswith("styles.xml"):
            continue
        if "comment" in name.lower():
            _take_comments(root := parse_xml(data), people, source)
        elif name.startswith("word/") and (hidden_styles or _WORD_SIGN.search(data)):
            source.label_runs(_take_runs(root := parse_xml(data), hidden_styles))
        elif name.startswith("ppt/slides/") and _SLIDE_SIGN.search(data):
            _take_hidden_shapes(root := parse_xml(data), source)
        elif name.startswith("ppt/notesSlides/"):
            lines = text_of(parse_xml(data)).splitlines()
            source.notes += (line for line in lines if any(map(str.isalpha, line)))  # not the slide's number
            continue
        elif name == _SHEETS and b"idden" in data:
            _take_hidden_sheets(root := parse_xml(data), markup, source)
        else:
            continue
        changed[name] = root
    return changed


def _people(markup: dict[str, bytes]) -> dict[str | None, str | None]:
    lists = (parse_xml(markup[name]) for name in _PEOPLE_FILES if name in markup)
    return {each.get("id"): each.get("name") or each.get("displayName") for root in lists for each in root}


def _take_comments(root: Element, people: dict[str | None, str | None], source: Source) -> None:
    listed = {str(number): each.text for number, each in enumerate(root.iterfind("{*}authors/{*}author"))}
    names = people | listed

    def part_of(element: Element) -> Part | None:
        if name_of(element) not in _COMMENTS:
            return None
        said = attributes_of(element)
        return Part("comment", said.get("author") or names.get(said.get("authorId") or said.get("personId")))

    for part, comment in labelled(root, part_of):
        is_copy = (part.author or "").startswith("tc={")  # of a thread, for older versions of Excel
        source.label(Part("comment") if is_copy else part, text_of(comment))


def _take_runs(root: Element, hidden_styles: set[str | None]) -> Iterator[Run]:
    for reference in list(root.iter("{*}commentReference")):
        remove(reference)
    for paragraph in list(root.iter("{*}p")):
        is_hidden = _value(paragraph.find("{*}pPr/{*}pStyle")) in hidden_styles
        for run in list(paragraph.iter("{*}r")):
            if part := _part_of_run(run, hidden_styles, is_hidden):
                yield part, _run_text(run)
                run.clear()
            elif run.find("{*}t") is not None:
                yield None, ""
        yield None, ""


def _part_of_run(run: Element, hidden_styles: set[str | None], is_in_hidden: bool) -> Part | None:
    for deletion in run.iterancestors("{*}del", "{*}moveFrom"):
        return Part("deleted text", attributes_of(deletion).get("author"))
    vanish = run.find("{*}rPr/{*}vanish")
    if vanish is not None:
        return None if _value(vanish) in _OFF else HIDDEN
    return HIDDEN if is_in_hidden or _value(run.find("{*}rPr/{*}rStyle")) in hidden_styles else None


def _run_text(run: Element) -> str:
    gaps = {"tab": "\t", "br": "\n", "cr": "\n", "p": "\n", "noBreakHyphen": "-"}
    inner = run.iter("{*}t", "{*}delText", *(f"{{*}}{name}" for name in gaps))
    return "".join(gaps.get(name_of(each)) or each.text or "" for each in inner)


def _hidden_styles(styles: bytes) -> set[str | None]:
    if b"vanish" not in styles:
        return set()
    heirs: dict[str | None, list[str]] = {}
    pending = []
    for style in parse_xml(styles).iter("{*}style"):
        name, vanish = attributes_of(style).get("styleId", ""), style.find("{*}rPr/{*}vanish")
        if vanish is None:
            heirs.setdefault(_value(style.find("{*}basedOn")), []).append(name)
        elif _value(vanish) not in _OFF:
            pending.append(name)
    for name in pending:
        pending += heirs.pop(name, [])
    return set(pending)


def _value(setting: Element | None) -> str | None:
    return None if setting is None else attributes_of(setting).get("val")


def _take_hidden_shapes(slide: Element, source: Source) -> None:
    def part_of(element: Element) -> Part | None:
        if name_of(element) not in ("sp", "grpSp", "graphicFrame"):
            return None
        settings = element.find("*/{*}cNvPr")
        is_hidden = settings is not None and settings.get("hidden") in _ON
        return HIDDEN if is_hidden or slide.get("show") in _OFF else None

    for part, shape in labelled(slide, part_of):
        source.label(part, text_of(shape))


def _take_hidden_sheets(workbook: Element, markup: dict[str, bytes], source: Source) -> None:
    files = {each.get("Id"): each.get("Target") for each in parse_xml(markup["xl/_rels/workbook.xml.rels"])}
    strings = list(parse_xml(markup.get("xl/sharedStrings.xml", b"<none/>")))
    for sheet in workbook.findall("{*}sheets/{*}sheet[@state]"):
        if sheet.get("state") == "visible":
            continue
        remove(sheet)
        file = str("/xl" / PurePosixPath(files[attributes_of(sheet)["id"]])).lstrip("/")
        for cell in parse_xml(markup[file]).iterfind(".//{*}c[@t]"):
            is_shared = cell.get("t") == "s"
            source.label(HIDDEN, text_of(strings[int(cell.findtext("{*}v"))] if is_shared else cell))
