"""Texture keys, and the rule that only a texture key's first occurrence in a text is marked or scored."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray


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
        key = self._recent
        passed = set()
        for token in drafts:
            passed.add(key)
            key = (*key, token)[-self.window :]
        is_whole = len(key) == self.window
        is_repeat = key in self._seen or key in passed
        return key if is_whole and not is_repeat else None


def texture_keys(token_ids: NDArray[np.integer], window: int) -> NDArray[np.integer]:
    """A view [n - window, window] whose row i is the texture key of position i + window."""
    if len(token_ids) <= window:
        return np.empty((0, window), token_ids.dtype)
    return sliding_window_view(token_ids[:-1], window)


def scored_positions(token_ids: NDArray[np.integer], window: int) -> NDArray[np.intp]:
    """The positions of a finished text that have a whole texture key, not seen before, ascending."""
    first_position: dict[tuple[int, ...], int] = {}
    for position, texture_key in enumerate(texture_keys(token_ids, window).tolist(), window):
        first_position.setdefault(tuple(texture_key), position)
    return np.array(list(first_position.values()), np.intp)
