"""Texts on their way to token ids: checked, cleaned, and tokenised once for all keys."""

import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter, length_hint
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.detect.cleaning import CLEANING, REPAIRS, original_offsets, rewrite
from dipmark_vllm.errors import DipmarkError

Text = str | Sequence[int] | NDArray[np.integer]
Ids = NDArray[np.uint32]
T = TypeVar("T")

MAX_LENGTH = 20_000_000  # characters, or token ids
TOO_LONG = f"the text is longer than the limit of {MAX_LENGTH:,} characters or token ids; split it"

_BATCH_LENGTH = 1 << 18
_BATCH_TEXTS = 1024
# A tokenizer takes one core and some 200 bytes a character for one string, so long ones go in pieces.
_PIECE = 1 << 15
_WORD_GAP = re.compile(r"(?<=\S) (?=\w)")


class _Encoded(NamedTuple):
    ids: Ids | None  # None where a row lacks this reading
    tokens_before: list[int]  # each piece of a text, and its end


class Batch:
    """Texts or lists of token ids. A row that is neither has an entry in `errors`, and no ids."""

    def __init__(self, given: Sequence[Text | DipmarkError], vocabulary: int) -> None:
        self.given = given
        self.errors: dict[int, DipmarkError] = {}
        self._clean: dict[int, str | Ids] = {}
        self._encoded: dict[tuple[int, bool], dict[int, _Encoded]] = {}
        for row, text in enumerate(given):
            try:
                self._clean[row] = _checked(text, vocabulary)
            except DipmarkError as error:
                self.errors[row] = error

    def ids(self, tokenizer: Tokenizer, rows: Iterable[int], repaired: bool = False) -> dict[int, Ids]:
        """The token ids of those `rows` that have this reading."""
        known = self._encoded.setdefault((id(tokenizer), repaired), {})
        rows = [row for row in rows if row in self._clean]
        texts = {}
        for row in rows:
            if row not in known:
                reading = self._reading(row, repaired)
                if isinstance(reading, str):
                    texts[row] = reading
                else:
                    known[row] = _Encoded(reading, [])
        known.update(zip(texts, _encode(tokenizer, texts.values()), strict=True))
        return {row: ids for row in rows if (ids := known[row].ids) is not None}

    def offsets(
        self, tokenizer: Tokenizer, row: int, repaired: bool, tokens: NDArray[np.intp]
    ) -> NDArray[np.intp]:
        """Where each of `tokens`, ascending, starts in the row as given. One past the last is its end."""
        given, reading = self.given[row], self._reading(row, repaired)
        if not isinstance(given, str) or not isinstance(reading, str):
            return tokens
        starts = _token_starts(tokenizer, reading, self._encoded[id(tokenizer), repaired][row], tokens)
        return original_offsets(given, CLEANING + REPAIRS * repaired, starts)

    def _reading(self, row: int, repaired: bool) -> str | Ids | None:
        clean = self._clean[row]
        if not repaired:
            return clean
        if isinstance(clean, str) and (mended := rewrite(clean, REPAIRS)) != clean:
            return mended
        return None


def batched(
    items: Iterable[T], text_of: Callable[[T], object] = lambda item: item, limit: int = _BATCH_LENGTH
) -> Iterator[list[T]]:
    """Lists that are large enough to vectorise and small enough to keep memory flat."""
    batch: list[T] = []
    length = 0
    for item in items:
        batch.append(item)
        length += length_hint(text_of(item))
        if length >= limit or len(batch) == _BATCH_TEXTS:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def _checked(text: Text | DipmarkError, vocabulary: int) -> str | Ids:
    if isinstance(text, DipmarkError):
        raise text
    if isinstance(text, np.ndarray):
        text = text.tolist()
    if not isinstance(text, str | list | tuple | range | array):
        raise DipmarkError(f"expected a text or a list of token ids, not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise DipmarkError(TOO_LONG)
    if isinstance(text, str):
        return rewrite(text, CLEANING)
    with suppress(TypeError, OverflowError):
        ids = np.frombuffer(array("I", text), np.uint32)
        if ids.max(initial=0) < vocabulary and bool not in set(map(type, text)):
            return ids
    at, wrong = next(
        (at, token)
        for at, token in enumerate(text)
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or not 0 <= token < vocabulary
    )
    raise DipmarkError(
        f"token_ids[{at}] is {wrong!r:.40}, which is not a token: ids run from 0 to {vocabulary - 1}"
    )


def _encode(tokenizer: Tokenizer, texts: Collection[str]) -> list[_Encoded]:
    ids = [array("I") for _ in texts]
    tokens_before = [[0] for _ in texts]
    pieces = ((number, piece) for number, text in enumerate(texts) for piece in _pieces(text))
    for group in batched(pieces, itemgetter(1), 2 * _BATCH_LENGTH):
        encodings = tokenizer.encode_batch_fast([piece for _, piece in group], add_special_tokens=False)
        for (number, _), encoding in zip(group, encodings, strict=True):
            ids[number].fromlist(encoding.ids)
            tokens_before[number].append(len(ids[number]))
    return [
        _Encoded(np.frombuffer(each, np.uint32), before)
        for each, before in zip(ids, tokens_before, strict=True)
    ]


def _token_starts(
    tokenizer: Tokenizer, text: str, encoded: _Encoded, tokens: NDArray[np.intp]
) -> NDArray[np.intp]:
    assert encoded.ids is not None
    if (
        len(tokens) == 2 and len(text) < _PIECE
    ):  # one passage: decoding is quicker, where it gives the text back
        prefixes = [tokenizer.decode(encoded.ids[:at].tolist(), skip_special_tokens=False) for at in tokens]
        if all(map(text.startswith, prefixes)):
            return np.array([len(prefix) for prefix in prefixes])
    # Offsets slow a tokenizer down, so only the pieces that hold one of `tokens` are encoded again.
    pieces = list(_pieces(text))
    characters_before = np.cumsum([0, *map(len, pieces)])
    cuts = tokens.searchsorted(encoded.tokens_before)
    starts = np.full(len(tokens), len(text))
    for numbers in batched(np.flatnonzero(np.diff(cuts)).tolist(), pieces.__getitem__):
        encodings: list[Any] = tokenizer.encode_batch([pieces[n] for n in numbers], add_special_tokens=False)
        for n, encoding in zip(numbers, encodings, strict=True):
            inside = slice(cuts[n], cuts[n + 1])
            starts[inside] = [
                encoding.token_to_chars(at)[0] for at in tokens[inside] - encoded.tokens_before[n]
            ]
            starts[inside] += characters_before[n]
    return starts


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space between two words, where tokenizers cut too."""
    start = 0
    while len(text) - start > 2 * _PIECE:
        gap = _WORD_GAP.search(text, start + _PIECE, start + 2 * _PIECE)
        end = gap.start() if gap else start + 2 * _PIECE
        yield text[start:end]
        start = end
    yield text[start:]
