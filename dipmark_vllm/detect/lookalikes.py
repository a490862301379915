"""Letters that were swapped for look-alikes from another script, by Unicode's confusables data.

A word that mixes scripts gives the disguise away. Real Russian or Greek has no such words, and is left
alone. A word that is all look-alikes, such as a Cyrillic "сор" for "cop", goes with its neighbours.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from dipmark_vllm.detect.rewriting import Edit

_HOME_SCRIPTS = ("LATIN", "CYRILLIC", "GREEK")  # the ones that a word can be restored to
# Greek, Cyrillic, Armenian, Cherokee, Coptic, Lisu, and full-width and mathematical letters.
_OTHER_LETTERS = (
    "\u0370-\u058f\u13a0-\u13ff\u2c80-\u2cff\ua4d0-\ua4f7\uff21-\uff3a\uff41-\uff5a\U0001d400-\U0001d6a3"
)
_OTHER_LETTER = re.compile(f"[{_OTHER_LETTERS}]")
_MIXTURE = re.compile(f"[A-Za-z][{_OTHER_LETTERS}]|[{_OTHER_LETTERS}][A-Za-z]")
_WORD = re.compile(f"[A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02af{_OTHER_LETTERS}]+")
_FEWEST_WORDS = 3  # science has the odd "Hα" or "TNFα", and typists slip
_FEWEST_SMALL_LETTERS = 2  # of a word's own script, for it to count


class _Word(NamedTuple):
    spellings: dict[str, str]  # in each script that can spell the whole word
    is_disguised: bool


def is_disguised(text: str) -> bool:
    if text.isascii() or not (_OTHER_LETTER.search(text) and _MIXTURE.search(text)):
        return False
    found = set()
    for match in _WORD.finditer(text):
        if not match[0].isascii() and _examine(match[0]).is_disguised:
            found.add(match[0])
            if len(found) == _FEWEST_WORDS:
                return True
    return False


def lookalikes(text: str) -> Iterable[Edit]:
    return _restored_words(text) if is_disguised(text) else ()


def _restored_words(text: str) -> Iterator[Edit]:
    clear_words = (_examine(match[0]).spellings for match in _WORD.finditer(text))
    script = next((next(iter(spellings)) for spellings in clear_words if len(spellings) == 1), "LATIN")
    for match in _WORD.finditer(text):
        spellings = _examine(match[0]).spellings
        if len(spellings) == 1:
            (script,) = spellings  # a word that only one script can spell sets the script of the next ones
        restored = spellings.get(script, match[0])
        if restored != match[0]:
            yield *match.span(), restored


@lru_cache(1 << 14)
def _examine(word: str) -> _Word:
    spellings = {}
    for script in _HOME_SCRIPTS:
        letters = [_in_script(letter, script) for letter in word]
        if all(letters):
            spellings[script] = "".join(letters)
    small_letters = Counter(_script(letter) for letter in word if letter.islower())
    is_mixed = len(set(map(_script, word))) > 1
    has_a_home = any(small_letters[script] >= _FEWEST_SMALL_LETTERS for script in spellings)
    return _Word(spellings, is_mixed and has_a_home)


@cache
def _script(letter: str) -> str:
    return unicodedata.name(letter, "").partition(" ")[0]


@cache
def _in_script(letter: str, script: str) -> str:
    """The everyday letter of `script` that looks like `letter`. It is empty where there is none."""
    if _script(letter) == script:
        return letter
    plain = unicodedata.normalize("NFKC", letter)
    if len(plain) == 1 and plain.isascii():
        letter = plain
    twins = [twin for twin in _twins(letter) if _script(twin) == script and _is_everyday(twin)]
    # Capital I and small l look alike, so the case decides.
    return min(twins, key=lambda twin: (twin.isupper() != letter.isupper(), twin), default="")


def _twins(letter: str) -> set[str]:
    """The data pairs each letter with one prototype, so its twins are up to two steps away."""
    from confusable_homoglyphs.confusables import confusables_data

    twins = {letter}
    for _ in range(2):
        twins |= {entry["c"] for twin in twins for entry in confusables_data.get(twin, ())}
    return {twin for twin in twins if len(twin) == 1 and twin.isalpha()}


def _is_everyday(letter: str) -> bool:
    return letter.isascii() or "Α" <= letter <= "ω" or "А" <= letter <= "я"
