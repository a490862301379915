"""Files that hold more than their author's own text."""

import csv

import pytest

from dipmark_vllm import Detector
from dipmark_vllm.detect import Document
from dipmark_vllm.reading.groups import pooled
from dipmark_vllm.reading.parts import with_parts
from dipmark_vllm.reading.reader import Reader
from dipmark_vllm.reading.record import Part, Record
from tests.samples import JOURNEYS, PARTS

INDEX = list(csv.DictReader((PARTS / "index.tsv").read_text().splitlines(), delimiter="\t"))


@pytest.fixture(scope="module")
def detector():
    return Detector.from_config(JOURNEYS / "key.toml")


@pytest.mark.parametrize("row", INDEX, ids=lambda row: row["file"])
def test_each_mark_is_found_and_pinned_on_the_right_person(detector, row):
    records = Reader().read(PARTS / row["file"])
    records = list(pooled(records, row["group by"]) if row["group by"] else records)
    results = detector.detect_batch([record.text for record in records])
    checked = list(zip(records, results, strict=True))
    marked = [record for record, result in checked if result.verdict == "watermarked"]
    marked_authors = [record.source for record in marked if not record.part]
    has_clear_body = not marked_authors and any(
        not record.part and not result.error for record, result in checked
    )
    outcomes = {
        "found": marked,
        "found or told": marked or any(result.error or result.warnings for result in results),
        "found, or refused by name": marked or "Outlook" in str(results[0].error),
        "body clear": has_clear_body,
        "in a part": has_clear_body and marked,
        f"only {' and '.join(marked_authors)}": True,
    }
    assert outcomes.get(row["expected"]), [(str(record), result.verdict) for record, result in checked]


def test_small_parts_are_pooled_by_kind_and_name_nobody():
    long, short = Document("word " * 200), Document("a few words of a remark")
    pieces = [(Part("comment", name), text) for name, text in (("Ann", long), ("Bo", short), ("Cy", short))]
    pieces.append((Part("quotation", "Di"), short))
    records = list(with_parts(Record("a.docx", Document("The essay.")), pieces))
    assert [record.label().get("part") for record in records] == [
        None,
        "comment by Ann",
        "comment",
        "quotation from Di",
    ]
    assert records[2].text.content == f"{short.content}\n\n{short.content}"
