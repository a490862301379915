import math
import re
import textwrap
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.repairs import REPAIRS
from dipmark_vllm.detect.rewriting import original_offsets, rewrite
from tests.samples import HUMAN, MARKED, REPLIES
from tests.texts import corpus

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
    assert original_offsets(text, steps, marks.tolist()) == [
        match.start() for match in re.finditer("X", text)
    ]


DAMAGE = {
    "doubled spaces": lambda text: text.replace(" ", "  "),
    **{
        f"U+{ord(space):04X}": lambda text, space=space: text.replace(" ", space)
        for space in "\u202f\u205f\u3000\u2800"
    },
    "look-alikes": lambda text: text.translate(str.maketrans("aceopxyABEHO", "асеорхуАВЕНΟ")),
    "full width": lambda text: text.translate(str.maketrans("aei", "ａｅｉ")),
    "variation selectors": lambda text: text.replace("e", "e\ufe01"),
    "quoted twice": lambda text: textwrap.indent(wrapped(text), "> > ", lambda _: True),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_that_leaves_no_trace_in_the_first_reading_is_undone(detector, damage):
    damaged = DAMAGE[damage](MARKED)
    result = detector.detect(damaged)
    assert result.verdict == "watermarked" and result.z_score > 0.95 * detector.detect(MARKED).z_score
    assert any("tampering" in warning for warning in result.warnings) == (
        damage in ("look-alikes", "full width")
    )


def test_the_readings_do_not_depend_on_how_well_the_first_one_scores(detector):
    """Here the first reading is no better than chance, as the long essay drowns what is left of the mark."""
    essay = curled(wrapped(f"{HUMAN}\n\n{MARKED.replace(' ', '  ')}\n\n{HUMAN[::-1]}", 60))
    first_reading = detector.keys[0].tokenizer.encode(essay).ids
    assert detector.detect(first_reading).p_value > 0.1
    assert detector.detect(essay).verdict == "watermarked"


GREEK = "Η γλώσσα είναι ο καθρέφτης του νου, και το όνομα ενός ΑΤΟΜΟΥ δεν αλλάζει."
SCIENCE = "Levels of TNFα, IFNγ and IL-1α rose near Hα, as NF-κB and the α-helix showed, by 5 μm or 3 kΩ."


@pytest.mark.parametrize("text", [GREEK, SCIENCE, "Она сорвала розу, а он — нет. We said OK, и всё."])
def test_real_greek_and_russian_are_left_alone(detector, text):
    assert rewrite(text, REPAIRS) == text.replace("’", "'") and not detector.detect(text).warnings
    disguised = DAMAGE["look-alikes"](HUMAN[:300])
    if text != SCIENCE:
        assert rewrite(f"{disguised}. {text}", REPAIRS).startswith(HUMAN[:300])
        assert text[12:30] in rewrite(f"{disguised}. {text}", REPAIRS)


def test_russian_that_is_disguised_with_latin_letters_is_restored():
    russian = "Вчера вечером мы долго гуляли по старому городу, а потом сидели около моря."
    assert rewrite(russian.translate(str.maketrans("аеорс", "aeopc")), REPAIRS) == russian


def test_russian_prose_is_seldom_called_tampered_with(detector):
    texts = textwrap.wrap(corpus("Russian")[:300_000], 1500)
    assert sum(bool(result.warnings) for result in detector.detect_many(texts)) <= 0.02 * len(texts)
