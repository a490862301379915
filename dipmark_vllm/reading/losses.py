"""The one check that nothing was lost: all the prose in a container's source is among the texts read.

The source comes from a crude pass that shares no code with the reader. What it alone saw is checked as
"other text", and the author's result says so.
"""

import html
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.reading.parts import Piece
from dipmark_vllm.reading.record import Part

UNPLACED = (
    "Some of the file's text could not be placed, so this verdict leaves it out. It has a result of its own, "
    'as "other text".'
)

_FEWEST_WORDS = 12  # that were missed, for them to be more than a label or a field's code
_PHRASE_WORDS = 4  # two texts share so many in a row by chance only now and then
_STRETCH_LETTERS = 16  # likewise
_NEARBY = 2000  # characters

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # in these scripts each letter counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")

_CODE = re.compile(r"<((?:\w+:)?(?:instrText|delInstrText|f|binary-data))(?:\s[^<>]*)?(?<!/)>[^<]*")
_HEAD_CODE = re.compile(r"<(script|style|title)\b[^<>]*(?<!/)>(?:[^<]+|<(?!/\1))*+", re.IGNORECASE)
_LINE_END = re.compile(
    r"<(?:\w+:)?(?:p|h|h\d|li|td|th|dt|dd|div|si|c|text|br|line-break|option|creator)(?:[\s/][^<>]*)?>"
    r"|</(?:\w+:)?(?:p|h|h\d|li|td|th|dt|dd|div|si|c|text|annotation|note)>",
    re.IGNORECASE,
)
_SPACE = re.compile(r"<\w+:(?:tab|s)\b[^<>]*>")
_TAG = re.compile(r"<[a-zA-Z/!?][^<>]*>")


def missed(source: str, read: Iterable[str]) -> list[Piece]:
    """The prose of `source` that none of the texts has. If there is any, warn with `UNPLACED`."""
    whole = "\n".join(read)
    known_lines = set(map(str.strip, whole.splitlines()))
    lines = (line for line in dict.fromkeys(map(str.strip, source.splitlines())) if line not in known_lines)
    doubtful = list(_not_in_order(lines, whole))
    if _word_count(doubtful) < _FEWEST_WORDS:
        return []

    words = _words(whole)
    vocabulary = set(words)
    wanted = {phrase for line in doubtful for phrase in _phrases(_words(line))}
    phrases = wanted.intersection(_phrases(words))
    lost = [passage for line in doubtful if (passage := _lost_in(line, vocabulary, phrases))]
    if _word_count(lost) >= _FEWEST_WORDS:
        lost = _without_respaced(lost, "".join(words))
    if _word_count(lost) < _FEWEST_WORDS:
        return []
    return [(Part("other text"), Document("\n\n".join(lost)))]


def without_tags(markup: str) -> str:
    """The crude pass over HTML or XML: a line for each paragraph."""
    prose = " ".join(_CODE.sub("", _HEAD_CODE.sub("", markup)).split())
    return html.unescape(_TAG.sub("", _SPACE.sub(" ", _LINE_END.sub("\n", prose))))


def _not_in_order(lines: Iterable[str], whole: str) -> Iterator[str]:
    """A PDF's lines are pieces of its paragraphs, and nearly every one comes just after the last."""
    place = 0
    for line in lines:
        found = whole.find(line, place, place + len(line) + _NEARBY)
        if found < 0:
            yield line
        place = max(place, found)


def _lost_in(line: str, vocabulary: set[str], phrases: set[tuple[str, ...]]) -> str:
    """From the first word that was not read to the last, unless they are a few among many."""
    words = _words(line)
    if len(words) < _PHRASE_WORDS:
        return "" if vocabulary.issuperset(words) else line
    is_read = [False] * len(words)
    for start, phrase in enumerate(_phrases(words)):
        if phrase in phrases:
            is_read[start : start + _PHRASE_WORDS] = [True] * _PHRASE_WORDS
    unread = [place for place, was_read in enumerate(is_read) if not was_read]
    if len(unread) > len(words) / 2:
        return line
    if len(unread) < _FEWEST_WORDS:
        return ""
    matches = list(_WORD.finditer(line))
    return line[matches[unread[0]].start() : matches[unread[-1]].end()]


def _without_respaced(passages: list[str], letters: str) -> list[str]:
    """Two readers of a PDF can see the same letters, and put the spaces in different places."""
    stretches = {passage: set(_stretches("".join(_words(passage)), _STRETCH_LETTERS)) for passage in passages}
    read = set().union(*stretches.values()).intersection(_stretches(letters, 1))
    return [passage for passage, own in stretches.items() if not own or not own <= read]


def _stretches(letters: str, step: int) -> Iterator[str]:
    last = len(letters) - _STRETCH_LETTERS
    starts = chain(range(0, last, step), [last] if last >= 0 else [])
    return (letters[start : start + _STRETCH_LETTERS] for start in starts)


def _words(text: str) -> list[str]:
    return _WORD.findall(text)


def _word_count(lines: Iterable[str]) -> int:
    return len(_words("\n".join(lines)))


def _phrases(words: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(_PHRASE_WORDS)), strict=False)
