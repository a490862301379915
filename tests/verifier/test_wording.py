"""Every sentence must be true of the worst text that can produce it."""

import csv
import io
import json
import re
from dataclasses import replace

import pytest

from dipmark_vllm.cli.verdicts import Printer
from dipmark_vllm.detect import Detection, Document, Passage
from dipmark_vllm.detect.result import OtherKey
from dipmark_vllm.reading.groups import pooled
from dipmark_vllm.reading.record import Record
from dipmark_vllm.report import pages
from dipmark_vllm.report.section import Section
from dipmark_vllm.report.summary import Summary

TEXT = "My own words. A weak edge. The strong middle. Another edge. " + "More of my own. " * 20
ESSAY = Record("essay.txt", Document(TEXT))
FOUND = Detection("watermarked", 1e-9, -9, "new", 90, 1700, 2880, 6.0, 1e-4)
MISSED = replace(FOUND, verdict="not_detected", p_value=0.5, log10_p=-0.3)


@pytest.fixture
def printed(capsys):
    def printed(record, result, as_json=False):
        printer = Printer(as_json)
        printer.add(record, result)
        printer.finish()
        return capsys.readouterr().out

    return printed


@pytest.fixture(params=["terminal", "page"])
def said(request, printed):
    return printed if request.param == "terminal" else lambda *given: pages.section_html(Section(*given))


def csv_row(record, result):
    (row,) = csv.DictReader(io.StringIO(Summary([Section(record, result).row]).csv))
    return row


def test_a_mark_that_was_not_located_is_somewhere(said):
    shown = said(ESSAY, FOUND)
    assert "found somewhere in this text" in shown and "could not be located" in shown
    assert "%" not in shown and "<mark" not in shown
    assert "somewhere" in csv_row(ESSAY, FOUND)["result"]


def test_a_share_is_a_least_and_the_strongest_sentence_is_quoted(said):
    result = replace(FOUND, passages=[Passage(0, 13, "new", (0, 13), 1), Passage(14, 59, "new", (27, 45), 4)])
    shown = said(ESSAY, result)
    assert "at least part" in shown and "at least 15% of" in shown and "does not clear the rest" in shown
    assert re.findall("(?:“|<blockquote>\n<p>)(.*?)[”<]", shown) == ["The strong middle."]


def test_every_key_is_named_with_its_passages_though_they_overlap(said):
    passages = [Passage(14, 45, "new", (14, 26), 5), Passage(27, 59, "old", (46, 59), 4)]
    result = replace(
        FOUND, passages=passages, other_keys=[OtherKey("old", -6, key_retired=True, key_tenant="acme")]
    )
    shown = said(ESSAY, result)
    assert "key old was found too, and that key is retired" in shown and "at least 11% of" in shown
    assert csv_row(ESSAY, result)["other_keys"] == "old"
    assert csv_row(ESSAY, result)["tenants"] == "acme"
    if "<mark" in shown:
        assert re.findall('<mark data-label="(.*?)"', shown) == ["key new", "key new and key old", "key old"]
        assert TEXT in re.sub("<.*?>", "", shown) and shown.count("</mark>") == 3
    else:
        assert "14 to 45 (key new)" in shown and "27 to 59 (key old)" in shown


def test_a_group_names_the_members_that_carry_the_mark(said, printed):
    posts = [Record("posts.csv", Document(TEXT), line, fields={"author": "ann"}) for line in (2, 3, 4)]
    (group,) = pooled(posts, "author")
    start = len(TEXT) + 2 + 14
    result = replace(FOUND, passages=[Passage(start, start + 12, "new", (start, start + 12), 4, member=1)])
    assert "At least these members carry it: posts.csv, line 3." in said(group, result)
    assert "characters 14 to 26 (posts.csv, line 3)" in printed(group, result)
    fields = json.loads(printed(group, result, as_json=True))
    assert fields["marked_members"] == [{"member": 1, "source": "posts.csv", "line": 3}]
    assert csv_row(group, result)["marked_members"] == "posts.csv, line 3"
    assert "cannot be told which members" in said(group, FOUND)


@pytest.mark.parametrize(
    ("tokens", "model", "phrase"),
    [
        (100, None, "found at 90 words"),
        (100, "a model", "found at 45 words"),
        (250, None, "a miss does not mean much"),
        (250, "a model", "a few marked sentences"),
        (2000, None, "one marked paragraph can be missed"),
    ],
)
def test_a_miss_says_what_it_is_worth_at_this_length(said, tokens, model, phrase):
    assert phrase in said(ESSAY, replace(MISSED, scored_tokens=tokens, model=model))
