"""What kind of token each id is, judged by its spelling. Weights and sentences both go by that."""

from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.detect.texts import Ids

Kinds = NDArray[np.uint8]

_UNKNOWN = 255
_STOPS = (".", "!", "?", "…")
_UNSPACED_STOPS = ("。", "！", "？", "।", "؟")
_CLOSERS = "\"'”’»)]*_"
_TITLES = {"Mr", "Mrs", "Ms", "Dr", "St", "Jr", "Prof", "Sen", "Rep", "Gov", "vs"}
_SHORT_WORD = 3


class Kind(IntEnum):
    # These follow a space.
    SHORT_WORD = 0
    WORD = 1
    CAPITALISED_WORD = 2
    SPACED_SYMBOL = 3
    SPACE = 4
    # These follow none.
    LETTERS = 5
    CAPITALISED_LETTERS = 6
    DIGITS = 7
    SYMBOL = 8
    COMMA = 9
    STOP = 10
    UNSPACED_STOP = 11
    LINE_BREAK = 12
    # These may follow a space or not.
    INITIAL = 13  # a full stop after it ends no sentence
    UNCASED = 14  # such as Chinese, or some of a character's bytes


class _Known(NamedTuple):
    """By id. The last entry stands for all ids beyond the vocabulary, which may be another key's."""

    kinds: Kinds
    spellings: NDArray[np.object_]


def kinds_of(tokenizer: Tokenizer, ids: Ids) -> Kinds:
    """Only the ids that turn up are decoded, as a whole vocabulary would delay a short text."""
    known = _known(tokenizer)
    kinds = known.kinds.take(ids, mode="clip")
    is_new = kinds == _UNKNOWN
    if not is_new.any():
        return kinds
    is_wanted = np.zeros(len(known.kinds), bool)
    is_wanted[ids[is_new]] = True
    (new,) = is_wanted.nonzero()
    # Some tokenizers drop the space before a first token, so another one goes first.
    first = tokenizer.encode("a", add_special_tokens=False).ids
    before = len(tokenizer.decode(first))
    spellings = [each[before:] for each in tokenizer.decode_batch([[*first, id_] for id_ in new.tolist()])]
    known.spellings[new] = spellings  # first, since another thread takes a known kind to mean that both are
    known.kinds[new] = [_kind(spelling) for spelling in spellings]
    return known.kinds.take(ids, mode="clip")


def spellings_of(tokenizer: Tokenizer, ids: Ids) -> list[str]:
    """Of ids that `kinds_of` has met. Any other is spelt as nothing, and so is a special token."""
    spellings: list[str] = _known(tokenizer).spellings.take(ids, mode="clip").tolist()
    return spellings


@lru_cache(16)
def _known(tokenizer: Tokenizer) -> _Known:
    kinds = np.append(np.full(tokenizer.get_vocab_size(), _UNKNOWN, np.uint8), np.uint8(Kind.UNCASED))
    return _Known(kinds, np.array([""] * len(kinds), object))


def _kind(spelling: str) -> Kind:
    bare = spelling.strip()
    if "\n" in spelling:
        return Kind.LINE_BREAK
    if not bare:
        return Kind.SPACE
    if bare.rstrip(_CLOSERS).endswith(_STOPS):
        return Kind.STOP
    if bare.endswith(_UNSPACED_STOPS):
        return Kind.UNSPACED_STOP

    is_spaced = spelling[0].isspace()
    first = bare[0]
    if bare in _TITLES or (len(bare) == 1 and bare.isupper() and bare != "I"):
        return Kind.INITIAL
    if first.isupper():
        return Kind.CAPITALISED_WORD if is_spaced else Kind.CAPITALISED_LETTERS
    if first.islower() and is_spaced:
        return Kind.SHORT_WORD if len(bare) <= _SHORT_WORD else Kind.WORD
    if first.islower():
        return Kind.LETTERS
    if first.isalpha() or first == "\ufffd":
        return Kind.UNCASED
    if is_spaced:
        return Kind.SPACED_SYMBOL
    if first.isdigit():
        return Kind.DIGITS
    return Kind.COMMA if first == "," else Kind.SYMBOL
