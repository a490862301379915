"""Undoing typesetting, quoting and disguise. No step sees a key.

A model may have written any of this itself, so the repairs make a further reading, which is paid for.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

from dipmark_vllm.detect.cleaning import replacing
from dipmark_vllm.detect.lookalikes import lookalikes
from dipmark_vllm.detect.markup import comment_marks, entities, tags, token_markers
from dipmark_vllm.detect.rewriting import Edit, Step

_QUOTES = dict.fromkeys("‘’‚", "'") | dict.fromkeys("“”„", '"')
_LIGATURES = {"…": "...", "ﬀ": "ff", "ﬁ": "fi", "ﬂ": "fl", "ﬃ": "ffi", "ﬄ": "ffl"}
_BREAKS = dict.fromkeys("\u2028\u2029\x85\v\f", "\n")
# The spaces that cleaning leaves, and the blanks that Unicode does not call spaces.
_SPACES = dict.fromkeys("\u1680\u180e\u202f\u205f\u2800\u3164\uffa0", " ")
_PLAIN = _QUOTES | _LIGATURES | _BREAKS | _SPACES
_TYPESET = re.compile(f"[{''.join(_PLAIN)}]")
_WIDE_SPACE = re.compile("\u3000(?<=[!-\u2e7f\uac00-\ud7a3]\u3000)")  # Chinese and Japanese keep theirs
# Bidirectional controls, variation selectors and tags, which mean nothing after Latin, Greek or Cyrillic.
_HIDDEN_ONE = "[\u034f\u202a-\u202e\u2066-\u206f\ufe00-\ufe0e\U000e0000-\U000e01ef]"
_HIDDEN = re.compile(f"{_HIDDEN_ONE}(?<![\u0590-\U0010ffff].){_HIDDEN_ONE}*")
_QUOTING = re.compile(r"^(?:> ?)+", re.MULTILINE)
_SPARE_SPACE = re.compile(r" (?<=\S )(?: *(?=\n)| +(?=\S))")
_LIST_ITEM = re.compile(r"\A(?:(?:[-*+•#>|]+|\d{1,3}[.)])\s|```)")
_BREAK_IN_A_SENTENCE = re.compile(r"\n(?<![\n.!?:]\n) *[^\W\dA-Z_]")
_WRAP_WIDTHS = range(30, 200)
_FULL_LINE = 0.85  # of the width; in a proportional font, full lines differ in their number of characters
_FEWEST = 3  # a stray quoted line or spare space is not worth a reading


def _typography(text: str) -> Iterable[Edit]:
    return () if text.isascii() else ((*match.span(), _PLAIN[match[0]]) for match in _TYPESET.finditer(text))


def _wide_spaces(text: str) -> Iterable[Edit]:
    return replacing(_WIDE_SPACE, text, " ") if "\u3000" in text else ()


def _hidden(text: str) -> Iterable[Edit]:
    return () if text.isascii() else replacing(_HIDDEN, text, "")


def _quoting(text: str) -> Iterable[Edit]:
    is_quoted = ">" in text and text.count("\n>") + text.startswith(">") >= _FEWEST
    return replacing(_QUOTING, text, "") if is_quoted else ()


def _spare_spaces(text: str) -> Iterable[Edit]:
    """Those at the end of a line, and those that double a space between words."""
    if text.count("  ") + text.count(" \n") < _FEWEST:
        return ()
    return (
        (*match.span(), "" if text[match.end()] == "\n" else " ") for match in _SPARE_SPACE.finditer(text)
    )


def _wrapping(text: str) -> Iterable[Edit]:
    return wrapped_line_ends(text) if _BREAK_IN_A_SENTENCE.search(text) else ()


def wrapped_line_ends(text: str) -> Iterator[Edit]:
    """Join two lines where the second one's first word would not have fitted on the first."""
    lines = text.split("\n")
    widths = sorted(len(line) for line in lines if len(line) in _WRAP_WIDTHS)
    if not widths:
        return
    full_width = _FULL_LINE * widths[len(widths) * 9 // 10]
    line_end = -1
    for line, following in pairwise(lines):
        line_end += len(line) + 1
        left, right = line.rstrip(), following.lstrip()
        if not left or not right or len(line) >= _WRAP_WIDTHS.stop or _LIST_ITEM.match(right):
            continue
        next_word = right.partition(" ")[0]
        if len(left) + 1 + len(next_word) > full_width:
            trailing, indent = len(line) - len(left), len(following) - len(right)
            yield line_end - trailing, line_end + 1 + indent, _joint(left, right)


def _joint(left: str, right: str) -> str:
    ends_in_a_hyphen = left[-1] == "-" and left[-2:-1].isalpha()
    return "" if ends_in_a_hyphen or _is_unspaced(left[-1]) or _is_unspaced(right[0]) else " "


@lru_cache(1 << 14)
def _is_unspaced(character: str) -> bool:
    """Chinese or Japanese, which break lines without a space."""
    return unicodedata.east_asian_width(character) in "WF" and not "가" <= character <= "힣"


REPAIRS: tuple[Step, ...] = (
    token_markers,
    entities,
    tags,
    entities,  # HTML that was itself escaped has a second layer
    _hidden,
    _typography,
    _wide_spaces,
    lookalikes,
    _quoting,
    comment_marks,
    _spare_spaces,
    _wrapping,
)
