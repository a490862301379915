"""No text may take more than linear time. Every pattern in the package is found and tried."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import dipmark_vllm
from dipmark_vllm import DipmarkError
from dipmark_vllm.detect.cleaning import CLEANING, composed
from dipmark_vllm.detect.rewriting import rewrite
from dipmark_vllm.reading.containers import Allowance
from dipmark_vllm.reading.kinds import kind_of
from dipmark_vllm.reading.mail import parse_mail
from dipmark_vllm.reading.sources.pdf import stream_warnings
from tests.pumping import hang_guard, hanging_input

PACKAGE = Path(dipmark_vllm.__file__).parent
INLINE = {"match", "fullmatch", "search", "sub", "subn", "split", "findall", "finditer"}
OPERATORS_OWN = {"dipmark_vllm.verifier.signing._PEM_BLOCK"}  # it reads only the signing key's file


def uses_of_re():
    """The names that each module takes from `re`."""
    for file in sorted(PACKAGE.rglob("*.py")):
        source = file.read_text()
        if "\nimport re\n" in source:
            attributes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute))
            module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
            yield module, {node.attr for node in attributes if getattr(node.value, "id", None) == "re"}


def patterns_in(value):
    if isinstance(value, re.Pattern):
        yield value
    elif isinstance(value, dict | list | tuple | set | frozenset):
        for item in value.items() if isinstance(value, dict) else value:
            yield from patterns_in(item)


def test_no_pattern_that_meets_a_text_is_inline_where_it_would_not_be_tried():
    inline = [module for module, names in uses_of_re() if names & INLINE]
    assert [module for module in inline if not module.startswith("dipmark_vllm.keys.")] == []


@pytest.mark.slow
def test_no_pattern_hangs_on_its_own_pieces():
    """Each is searched for, so one that is only matched at the start must say so with `\\A`."""
    patterns = {
        pattern: f"{module}.{name}"
        for module, names in uses_of_re()
        if "compile" in names
        for name, value in vars(importlib.import_module(module)).items()
        if f"{module}.{name}" not in OPERATORS_OWN
        for pattern in patterns_in(value)
    }
    assert len(patterns) > 50
    hanging = [(name, found) for pattern, name in patterns.items() if (found := hanging_input(pattern))]
    assert hanging == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "control",
    [r"\A(<!--.*?-->\s*)*<html", r"\A(id:.*\s+)*data", r"\s*;", r"<meta[^>]+charset", r"\Ax.*<plist.*URL"],
)
def test_a_pattern_that_is_exponential_or_quadratic_is_caught(control):
    assert hanging_input(re.compile(control), seconds=0.3)


@pytest.mark.parametrize(
    ("line", "ending", "kind"),
    [(b"<!-- comment -->\n", b"<html>", "html"), (b"id: 1\r\n", b"data: {", "stream")],
)
def test_a_file_that_nearly_has_a_kind_is_told_at_once(line, ending, kind):
    with hang_guard():
        assert [kind_of(line * 200 + end, "") for end in (ending, b"Words.")] == [kind, "auto"]


def test_a_long_run_of_accents_is_composed_at_once():
    text = "e" + "\u0301" * 100_000 + "\u0316" * 100_000
    with hang_guard():
        assert composed(text)[0] == rewrite(text, CLEANING)[0] == "é"


def test_a_pdf_of_many_pictures_is_looked_through_at_once():
    with hang_guard():
        assert "pictures" in list(stream_warnings(b"<</Subtype /Image>> stream\nendstream " * 50_000))[-1]


def test_an_email_with_a_huge_header_is_read_or_refused_at_once():
    with hang_guard():
        (body,) = parse_mail(b"From: " + b"a@b," * 100_000 + b"\n\nWords.", Allowance()).bodies
        assert body.text == "Words."
        with pytest.raises(DipmarkError, match="header is longer"):
            parse_mail(b"Content-Type: text/plain" + b";a=b" * 100_000 + b"\n\nWords.", Allowance())
