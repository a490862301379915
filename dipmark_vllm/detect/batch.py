"""Texts on their way to token ids: checked, cleaned, and tokenised once for all keys."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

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


class Batch:
    """Texts or lists of token ids. A row that is neither has an entry in `errors`, and no ids."""

    def __init__(self, given: Sequence[Text | DipmarkError], vocabulary: int) -> None:
        self.given = given
        self.errors: dict[int, DipmarkError] = {}
        self._clean: dict[int, str | Ids] = {}
        self._ids: dict[tuple[int, bool], dict[int, Ids | None]] = {}
        for row, text in enumerate(given):
            try:
                self._clean[row] = _checked(text, vocabulary)
            except DipmarkError as error:
                self.errors[row] = error

    def ids(self, tokenizer: Tokenizer, rows: Iterable[int], repaired: bool = False) -> dict[int, Ids]:
        """The token ids of those `rows` that have this reading."""
        known = self._ids.setdefault((id(tokenizer), repaired), {})
        rows = [row for row in rows if row in self._clean]
        texts = {}
        for row in rows:
            if row not in known:
                reading = self._reading(row, repaired)
                if isinstance(reading, str):
                    texts[row] = reading
                else:
                    known[row] = reading
        known.update(zip(texts, _encode(tokenizer, texts.values()), strict=True))
        return {row: ids for row in rows if (ids := known[row]) is not None}

    def offsets(
        self, tokenizer: Tokenizer, row: int, repaired: bool, tokens: NDArray[np.intp]
    ) -> NDArray[np.intp]:
        """Where each of `tokens`, ascending, starts in the row as given. One past the last is its end."""
        given, reading = self.given[row], self._reading(row, repaired)
        if not isinstance(given, str) or not isinstance(reading, str):
            return tokens
        starts: list[int] = []
        tokens_before = characters_before = 0
        for pieces in batched(_pieces(reading)):
            encodings: list[Any] = tokenizer.encode_batch(pieces, add_special_tokens=False)
            for piece, encoding in zip(pieces, encodings, strict=True):
                wanted = tokens[len(starts) : np.searchsorted(tokens, tokens_before + len(encoding))]
                starts += (
                    characters_before + encoding.token_to_chars(at)[0] for at in wanted - tokens_before
                )
                tokens_before += len(encoding)
                characters_before += len(piece)
        starts += [len(reading)] * (len(tokens) - len(starts))
        return original_offsets(given, CLEANING + REPAIRS * repaired, np.array(starts, np.intp))

    def _reading(self, row: int, repaired: bool) -> str | Ids | None:
        clean = self._clean[row]
        if not repaired:
            return clean
        if isinstance(clean, str) and (mended := rewrite(clean, REPAIRS)) != clean:
            return mended
        return None


def batched(items: Iterable[T], text_of: Callable[[T], object] = lambda item: item) -> Iterator[list[T]]:
    """Lists that are large enough to vectorise and small enough to keep memory flat."""
    batch: list[T] = []
    length = 0
    for item in items:
        batch.append(item)
        with suppress(TypeError):
            length += len(text_of(item))  # type: ignore[arg-type]
        if length >= _BATCH_LENGTH or len(batch) == _BATCH_TEXTS:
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


def _encode(tokenizer: Tokenizer, texts: Iterable[str]) -> list[Ids]:
    jobs: list[tuple[array[int], str]] = []
    ids: list[array[int]] = []
    for text in texts:
        ids.append(array("I"))
        jobs += ((ids[-1], piece) for piece in _pieces(text))
    for group in batched(jobs, lambda job: job[1]):
        encodings = tokenizer.encode_batch_fast([piece for _, piece in group], add_special_tokens=False)
        for (target, _), encoding in zip(group, encodings, strict=True):
            target.fromlist(encoding.ids)
    return [np.frombuffer(target, np.uint32) for target in ids]


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space between two words, where tokenizers cut too."""
    start = 0
    while len(text) - start > 2 * _PIECE:
        gap = _WORD_GAP.search(text, start + _PIECE, start + 2 * _PIECE)
        end = gap.start() if gap else start + 2 * _PIECE
        yield text[start:end]
        start = end
    yield text[start:]
