"""Text that was stored inside something else is restored in the second reading."""

import html
import textwrap

import pytest
from markdown_it import MarkdownIt
from tokenizers.pre_tokenizers import ByteLevel

from dipmark_vllm.detect.readings import read

TEXT = "## Café\n\nIt's **bold** & *plain*.\n\n1. One thing\n2. Another\n\n- A point\n- A second\n\nThe end."
PAGE = MarkdownIt().render(TEXT)
LINES = "The first thought.\n\nThe second thought.\n\nThe third."


def last_reading(text):
    return list(read(text, 100).readings.values())[-1][0].strip()


@pytest.mark.parametrize(
    "stored",
    [
        PAGE,
        PAGE.replace("\n", ""),
        html.escape(PAGE),
        html.escape(TEXT),
        "".join(piece for piece, _ in ByteLevel(add_prefix_space=False).pre_tokenize_str(TEXT)),
        TEXT.replace(" ", "\u2581"),
    ],
)
def test_html_and_raw_tokens_give_the_text_back(stored):
    assert last_reading(stored) == TEXT


@pytest.mark.parametrize("mark", ["# ", "    # ", "// ", "/// ", " * ", "-- "])
def test_comment_marks_are_taken_off(mark):
    assert last_reading("/*\n" + textwrap.indent(LINES, mark, lambda _: True)) == "/*\n" + LINES


@pytest.mark.parametrize("text", ["# Title\n\n* One\n* Two\n* Three\n\n# Next", "Ġanni mar Ġenova u Ċipru."])
def test_markdown_and_maltese_cost_no_second_reading(text):
    assert list(read(text, 100).readings) == ["first"]


def test_a_list_of_paragraphs_keeps_each_beside_its_number():
    text = "1. One thing\n\n2. Another"
    assert last_reading(MarkdownIt().render(text)) == text
