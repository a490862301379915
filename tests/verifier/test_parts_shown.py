"""A mark in a part of a file never reads as a verdict on the file's author."""

import csv
import io

import pytest

from dipmark_vllm import Detector
from dipmark_vllm.cli.verdicts import Printer
from dipmark_vllm.detect import Document
from dipmark_vllm.reading.record import Part, Record
from dipmark_vllm.report import pages, wording
from dipmark_vllm.report.section import Gatherer, Section
from dipmark_vllm.report.summary import Summary
from tests.samples import HUMAN, MARKED

COMMENT = Part("comment", "Ms <Grey>")
CLASS = [
    Record("class.zip/9b/ada.docx", Document(HUMAN[:2000])),
    Record("class.zip/9b/ada.docx", Document(MARKED), part=COMMENT),
    Record("class.zip/9b/ada.docx", Document(MARKED), part=Part("deleted text")),
    Record("class.zip/9b/bo.docx", Document(HUMAN[:2000])),
    Record("class.zip/9b/bo.docx", Document(HUMAN[:600]), part=COMMENT),
    Record("class.zip/9b/late/cy.json", Document(MARKED), turn=1),
    Record("class.zip/9b/late/cy.json", Document(MARKED), part=Part("tool call"), turn=2),
]


@pytest.fixture
def checked(config_file):
    results = Detector.from_config(config_file).detect_many(record.text for record in CLASS)
    return list(zip(CLASS, results, strict=True))


@pytest.fixture
def sections(checked):
    gathered = []
    gatherer = Gatherer(gathered.append)
    for record, result in checked:
        gatherer.add(Section(record, result))
    gatherer.flush()
    return gathered


def test_the_terminal_counts_parts_apart_and_gives_a_clean_one_a_line(checked, capsys):
    printer = Printer(as_json=False)
    for each in checked:
        printer.add(*each)
    printer.finish()
    said = " ".join(capsys.readouterr().out.split())
    assert "ada.docx: No watermark found (not_detected)" in said
    assert f"{COMMENT}: Watermark found in a {COMMENT} (watermarked) {wording.NOT_THE_AUTHORS}" in said
    assert said.count("bo.docx") == 1 and wording.also_checked([str(COMMENT)]) in said
    assert "3 checked: 1 watermarked, 2 not detected" in said
    assert "4 checked, 3 watermarked. Marked only in a part: 1 file." in said


def test_a_summary_leads_with_each_files_name_and_counts_authors_apart_from_parts(sections):
    summary = Summary([section.row for section in sections])
    assert (summary.counts["marked"], summary.only_in_a_part, summary.counts["plain"]) == (1, 1, 1)
    assert [(row.name, summary.folder_of(row)) for row in summary.rows[1:3]] == [
        ("bo.docx", ""),
        ("cy.json, turn 1", "late"),
    ]
    shown = pages.summary_html(summary)
    assert shown.count("class.zip") == 1 and "<strong>1</strong> marked only in a part" in shown

    rows = list(csv.DictReader(io.StringIO(summary.csv.removeprefix("\ufeff"))))
    assert len(rows) == len(CLASS) and rows[0]["folder"] == "class.zip/9b"
    assert [(row["result"], row["part"]) for row in rows[:2]] == [
        ("No watermark found", ""),
        (f"Watermark found in a {COMMENT}", str(COMMENT)),
    ]


def test_only_a_part_that_holds_something_gets_a_section_inside_its_files(sections):
    ada, bo = map(pages.section_html, sections[:2])
    assert (ada.count("<section"), bo.count("<section")) == (3, 1)
    assert "A watermark was found outside the author" in ada and 'class="marked"' not in ada
    assert "<Grey>" not in ada + bo


@pytest.mark.parametrize("end", ["", "."])
def test_a_remedy_for_a_terminal_is_cut_off(end):
    problem = f"save it as UTF-8 (in a terminal: --encoding cp1252){end}"
    assert wording.without_terminal_remedy(problem) == f"save it as UTF-8{end}"
