"""Texture keys, and the rule that only a texture key's first occurrence in a text is marked or scored."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray


class History:
    """The texture keys of one reply as it is generated. The prompt never enters it."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.length = 0
        self._recent: tuple[int, ...] = ()
        self._seen: set[tuple[int, ...]] = set()

    def extend(self, tokens: Iterable[int]) -> None:
        """Record tokens that are final."""
        for token in tokens:
            self._seen.add(self._recent)
            self._recent = (*self._recent, token)[-self.window :]
            self.length += 1

    def texture_key(self, drafts: Sequence[int] = ()) -> tuple[int, ...] | None:
        """The texture key of the position after `drafts`, or None where it is sampled unmarked.

        Drafts are speculative tokens that follow the final ones. They leave no trace.
        """
        key, passed = self._recent, set()
        for token in drafts:
            passed.add(key)
            key = (*key, token)[-self.window :]
        return None if len(key) < self.window or key in self._seen or key in passed else key


def texture_keys(token_ids: NDArray[np.integer], window: int) -> NDArray[np.integer]:
    """A view [n - window, window] whose row i is the texture key of position i + window."""
    if len(token_ids) <= window:
        return np.empty((0, window), token_ids.dtype)
    return sliding_window_view(token_ids[:-1], window)


def scored_positions(
    token_ids: NDArray[np.integer], window: int, starts: ArrayLike = (0,)
) -> NDArray[np.intp]:
    """The positions of a finished text that have a whole texture key, not seen before, ascending.

    `token_ids` may be several texts end to end, which begin at `starts`. Each has its own history.
    """
    keys = texture_keys(token_ids, window)
    starts = np.asarray(starts)
    text = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(token_ids)))
    scored = text[: len(keys)] == text[window:]
    columns = [text[window:], *keys.T]
    # Comparing whole keys is slow, so only those that may repeat are compared.
    rows = _rows_sharing_a_hash(columns)
    rows = rows[scored[rows]]
    table = np.array([column[rows] for column in columns])
    order = np.lexsort(table)  # stable, so each run of equal keys starts with the earliest
    scored[rows[order[1:]]] = np.diff(table[:, order]).any(axis=0)
    return np.flatnonzero(scored) + window


def _rows_sharing_a_hash(columns: list[NDArray[np.integer]]) -> NDArray[np.intp]:
    """Ascending, and including every row that equals another."""
    digest = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        digest += column.astype(np.uint64)
        digest *= np.uint64(0x9E3779B97F4A7C15)
    # The row number rides in the low bits, because sorting values is faster than sorting indices.
    low = np.uint64(2 ** len(digest).bit_length() - 1)
    tagged = np.sort(digest & ~low | np.arange(len(digest), dtype=np.uint64))
    pairs = np.flatnonzero(tagged[1:] ^ tagged[:-1] <= low)
    shared = np.zeros(len(digest), bool)
    shared[tagged[pairs] & low] = shared[tagged[pairs + 1] & low] = True
    return np.flatnonzero(shared)
