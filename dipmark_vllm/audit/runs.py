"""A text as runs of letters, and the few of them that stand for a reply.

Stored logs depend on every rule and number here. The choice is winnowing (Schleimer, Wilkerson and Aiken,
2003): of any `WINDOW` runs in a row, the one with the least hash is kept, whatever text stands around them.
"""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

# Each step joins a span with the one that begins so many places later.
RUN_STEPS = (1, 2, 4, 8, 16, 16)
_WINDOW_STEPS = (1, 2, 4, 8, 8)
RUN = 1 + sum(RUN_STEPS)  # 48 letters, or about eleven words of English
WINDOW = 1 + sum(_WINDOW_STEPS)

_LIST_NUMBER = re.compile(r"\d(?<![^\W_]\d)\d?[.)](?!\d)")  # it is lost with the Markdown
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_LETTERS_IN_AN_UNSPACED = 3  # a Chinese or Japanese character says about as much
_KEPT_CATEGORIES = {"Ll", "Lu", "Lo", "Nd", "Mc"}
_LAST_CACHED = 0xFFFF
_ASCII_MARKS = bytes(code for code in range(128) if not chr(code).isalnum())
_NOT_ASCII = re.compile(r"[^\x00-\x7f][^\x00-\x7f]*")  # with `+`, the search for its start is slower


class _Folding(dict[int, str | None]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str | None:
        parts = unicodedata.normalize("NFKD", chr(code)).casefold()
        kept = "".join(part for part in parts if unicodedata.category(part) in _KEPT_CATEGORIES)
        folded = kept * _LETTERS_IN_AN_UNSPACED if _UNSPACED.match(kept) else kept or None
        if code <= _LAST_CACHED:
            self[code] = folded
        return folded


_FOLDING = _Folding()


def letters_of(text: str) -> str:
    """Letters and digits, without case or accents. Spacing, punctuation and Markdown are gone."""
    # One curly quote would put the whole of `str.translate` on its slow path, so ASCII is folded as bytes.
    encoded = _LIST_NUMBER.sub("", text).encode(errors="surrogatepass")
    folded = encoded.translate(None, _ASCII_MARKS).lower().decode(errors="surrogatepass")
    return _NOT_ASCII.sub(lambda run: run[0].translate(_FOLDING), folded)


def run_hashes(letters: str, multipliers: Hashes) -> Hashes:
    """One for each run, in order. There is an odd multiplier for each of `RUN_STEPS`."""
    hashes = np.frombuffer(letters.encode("utf-32-le"), "<u4").astype(np.uint64)
    for step, multiplier in zip(RUN_STEPS, multipliers, strict=True):
        hashes = hashes[:-step] * multiplier + hashes[step:]
    return hashes * multipliers[0]  # so that the last letter reaches the high bits too


def chosen_hashes(texts: Sequence[str], multipliers: Hashes) -> list[Hashes]:
    """Those that stand for each text's letters. Its first run and its last are among them."""
    hashes = least = run_hashes("".join(texts), multipliers)
    for step in _WINDOW_STEPS:
        least = np.minimum(least[:-step], least[step:])
    is_new = np.ones(len(least), bool)
    is_new[1:] = least[1:] != least[:-1]

    chosen, start = [], 0
    for text in texts:
        runs = len(text) - RUN + 1
        if runs >= WINDOW:
            inner = slice(start, start + runs - WINDOW + 1)
            is_new[start] = True
            chosen.append(np.concatenate([least[inner][is_new[inner]], hashes[[start, start + runs - 1]]]))
        else:
            chosen.append(hashes[:0])
        start += len(text)
    return chosen
