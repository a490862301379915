import math
import re
import textwrap
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipmark_vllm.detect.cleaning import CLEANING, REPAIRS, original_offsets, rewrite
from tests.detect.samples import MARKED, REPLIES

ACCENTED = f"{MARKED}\nZażółć gęślą jaźń, café."


def wrapped(text, width=72):
    return "\n".join(textwrap.fill(line, width) for line in text.split("\n"))


def curled(text):
    return re.sub(r'"(?=\w)', "“", text).replace('"', "”").replace("'", "’")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + ACCENTED,
        ACCENTED.replace("\n", "\r\n"),
        ACCENTED.replace("\n", "\r"),
        unicodedata.normalize("NFD", ACCENTED),
        f"\n \n{ACCENTED}\n\n",
        ACCENTED.replace(" ", "\u00a0"),
        "\u200b".join(ACCENTED),
        "\u200d\u200c".join(ACCENTED),
    ],
    ids=["BOM", "CRLF", "CR", "NFD", "blank lines", "no-break spaces", "zero-width spaces", "joiners"],
)
def test_saving_changes_nothing(detector, saved):
    result, clean = detector.detect(saved), detector.detect(ACCENTED)
    assert (result.green, result.trials, result.p_value) == (clean.green, clean.trials, clean.p_value)


def test_joiners_stay_where_they_are_spelling():
    for text in ("می\u200cخواهم", "👩\u200d🚀"):
        assert rewrite(text, CLEANING) == text


@pytest.mark.parametrize(
    "damage", [wrapped, lambda text: curled(wrapped(text, 50))], ids=["72", "50 and quotes"]
)
def test_repair_restores_the_score(detector, damage):
    tokenizer = detector.keys[0].tokenizer
    clean, repaired, unrepaired = (
        sum(result.z_score for result in detector.detect_many(form(reply["text"]) for reply in REPLIES))
        for form in (str, damage, lambda text: tokenizer.encode(damage(text)).ids)
    )
    assert unrepaired < 0.87 * clean
    assert repaired > 0.97 * clean


def test_spare_spaces_are_undone(detector):
    typed = MARKED.replace(". ", ".  ").replace("\n\n", " \n\n")
    assert detector.detect(typed).green == detector.detect(MARKED).green


def test_a_second_reading_is_paid_for(detector):
    text = " ".join(MARKED.split())
    clean, repaired = detector.detect(text), detector.detect(textwrap.fill(text, 60, break_on_hyphens=False))
    assert repaired.repaired and repaired.green == clean.green
    assert repaired.log10_p == pytest.approx(clean.log10_p + math.log10(2))


def test_unwrapping_keeps_paragraphs_lists_and_words():
    full = "A line that is just about as long as all the other ones, so well-"
    text = f"{full}\nwrapped.\nShort.\n{full}\n- item\n\n{'字' * 66}\n{'字' * 5}"
    assert rewrite(text, REPAIRS) == f"{full}wrapped.\nShort.\n{full}\n- item\n\n{'字' * 71}"


@given(st.lists(st.sampled_from(["X", "\r\n", "\u200b", "e\u0301", "…", "ﬁ", " ", "word " * 8])).map("".join))
def test_offsets_lead_back_to_the_text_as_given(text):
    steps = CLEANING + REPAIRS
    marks = np.array([match.start() for match in re.finditer("X", rewrite(text, steps))], int)
    assert original_offsets(text, steps, marks).tolist() == [
        match.start() for match in re.finditer("X", text)
    ]
