"""Signs that what was read from a file is not its text."""

import re
from collections.abc import Iterator

_UNMAPPED = re.compile("[?\ufffd\0-\b\x0e-\x1f\ue000-\uf8ff]")
_MOST_UNMAPPED = 0.08  # of the characters
# Few languages have any of these letters as a word.
_LONE_LETTER = re.compile(r" [b-hj-np-tB-HJ-NP-T](?= [a-z])")
_MOST_LONE_LETTERS = 0.04  # of the words
_LONGEST_WORD = 30
_RUN_TOGETHER = re.compile(f"[a-z]{{{_LONGEST_WORD}}}")


def garbling(text: str) -> Iterator[str]:
    words = text.count(" ") + 1
    has_unmapped = len(_UNMAPPED.findall(text)) > max(_MOST_UNMAPPED * len(text), 20)
    is_spaced_out = len(_LONE_LETTER.findall(text)) > max(_MOST_LONE_LETTERS * words, 5)
    long_words = " ".join(word for word in text.split() if len(word) >= _LONGEST_WORD)
    is_run_together = len(_RUN_TOGETHER.findall(long_words)) > max(words / 10, 3)
    if has_unmapped or is_spaced_out or is_run_together:
        yield (
            "The text came out garbled, which can hide a mark. Ask for the original file, or run OCR "
            "on this one."
        )
