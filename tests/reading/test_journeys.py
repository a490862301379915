"""Marked replies in the forms in which analysts get them."""

import csv

import pytest

from dipmark_vllm import Detector
from dipmark_vllm.reading.groups import pooled
from dipmark_vllm.reading.reader import Reader
from tests.samples import JOURNEYS

INDEX = list(csv.DictReader((JOURNEYS / "index.tsv").read_text().splitlines(), delimiter="\t"))


@pytest.fixture(scope="module")
def detector():
    return Detector.from_config(JOURNEYS / "key.toml")


@pytest.mark.parametrize("row", INDEX, ids=lambda row: row["file"])
def test_each_journey_is_found_or_else_told(detector, row):
    data = (JOURNEYS / row["file"]).read_bytes()
    is_table = row["file"].endswith(".csv")  # the one kind that has no signature
    for name in [row["file"]] if is_table else [row["file"], "no-suffix", "wrong.txt"]:
        results = detector.detect_batch([record.text for record in Reader().read_bytes(data, name)])
        is_found = any(result.verdict == "watermarked" for result in results)
        is_told = any(result.error or result.warnings for result in results)
        assert is_found or (is_told and row["expected"] == "found or told"), name


@pytest.mark.parametrize(
    "name", ["pdf-latex-2col.pdf", "pdf-latex-linenumbers.pdf", "web-menus.html", "rtf.rtf"]
)
def test_lost_formatting_is_restored_and_what_surrounds_the_text_is_left_out(detector, name):
    (record,) = Reader().read(JOURNEYS / name)
    clean = detector.detect((JOURNEYS / "clean" / "s3.txt").read_text("utf-8"))
    result = detector.detect(record.text)
    assert result.z_score > 0.95 * clean.z_score > detector.detect(record.text.content).z_score
    assert not result.warnings
    (passage,) = result.passages
    assert "Avoid Gifts" in record.text.content[passage.start : passage.end]


def test_short_replies_are_found_together(detector):
    records = list(Reader().read(JOURNEYS / "short-replies.csv"))
    assert min(result.log10_p for result in detector.detect_many(record.text for record in records)) > -5
    (pool,) = pooled(records, "author")
    assert detector.detect(pool.text).log10_p < -9
