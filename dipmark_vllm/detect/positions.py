"""`scheme.scored_positions` for many texts at once, or for one of many millions of tokens."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.texts import Ids

Places = NDArray[np.integer]

_CHUNK = 1 << 20  # tokens handled at a time, which bounds the temporary arrays
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Positions:
    """The scored tokens of texts that lie end to end in `ids`. They depend on no secret.

    No texture key reaches across one of `part_starts`. The parts between two of `subject_starts` share a
    history. Both arrays end with the length of `ids`.
    """

    def __init__(
        self, ids: Ids, window: int, subject_starts: Places, part_starts: Places | None = None
    ) -> None:
        self.ids = ids
        self.window = window
        self._subject_starts = subject_starts
        is_scored = self._has_texture_key(subject_starts if part_starts is None else part_starts)
        for repeats in self._repeats(is_scored):
            is_scored[repeats] = False
        self.places = _true_places(is_scored)  # in `ids`, ascending
        self.bounds = self.places.searchsorted(subject_starts.astype(np.int32))  # of each subject in `places`
        self.counts = self.bounds[1:] - self.bounds[:-1]

    def of(self, row: int) -> Places:
        return self.places[self.bounds[row] : self.bounds[row + 1]]

    def _has_texture_key(self, part_starts: Places) -> NDArray[np.bool_]:
        has_key = np.ones(len(self.ids) + self.window, bool)
        has_key[np.add.outer(part_starts, np.arange(self.window))] = False
        return has_key[: len(self.ids)]

    def _repeats(self, has_key: NDArray[np.bool_]) -> Iterator[Places]:
        """The places whose texture key came earlier in the same subject.

        Comparing all keys would be slow, so places are sorted by a hash, and only neighbours are compared.
        """
        low_bits = np.uint64(2 ** len(self.ids).bit_length() - 1)
        tagged = self._tagged_hashes(has_key, low_bits)
        colliding = [np.empty(0, np.uint64)]
        for first in range(0, len(tagged), _CHUNK):
            chunk = tagged[first : first + _CHUNK + 1]
            (pairs,) = (chunk[1:] ^ chunk[:-1] <= low_bits).nonzero()
            if not len(pairs):
                continue
            earlier = (chunk[pairs] & low_bits).astype(np.intp)
            later = (chunk[pairs + 1] & low_bits).astype(np.intp)
            is_same = (self._identities(earlier) == self._identities(later)).all(axis=0)
            yield later[is_same]
            colliding.append(chunk[pairs[~is_same]] & ~low_bits)

        # Different keys that share a hash may lie interleaved, which hides repeats from their neighbours.
        for digest in set(np.concatenate(colliding)):  # np.unique would import numpy.ma at every start
            group = tagged[tagged.searchsorted(digest) : tagged.searchsorted(digest | low_bits, "right")]
            places = (group & low_bits).astype(np.intp)
            firsts = np.unique(self._identities(places), axis=1, return_index=True)[1]
            yield np.delete(places, firsts)

    def _tagged_hashes(self, has_key: NDArray[np.bool_], low_bits: np.uint64) -> NDArray[np.uint64]:
        """Sorted. Each place rides in the low bits of its hash, as values sort faster than indices."""
        tagged = np.empty(np.count_nonzero(has_key), np.uint64)
        filled = 0
        for first in range(self.window, len(self.ids), _CHUNK):
            end = min(first + _CHUNK, len(self.ids))
            edges = np.minimum(np.maximum(self._subject_starts, first), end)
            digest = (np.arange(len(edges) - 1, dtype=np.uint64) * _ODD).repeat(edges[1:] - edges[:-1])
            for back in range(1, self.window + 1):
                digest ^= self.ids[first - back : end - back]
                digest *= _ODD
            digest &= ~low_bits
            digest |= np.arange(first, end, dtype=np.uint64)
            kept = digest[has_key[first:end]]
            tagged[filled : filled + len(kept)] = kept
            filled += len(kept)
        tagged.sort()
        return tagged

    def _identities(self, places: Places) -> NDArray[np.integer]:
        """[1 + window, n]: each place's subject and its texture key."""
        subjects = self._subject_starts.searchsorted(places, "right")
        return np.array([subjects, *(self.ids[places - back] for back in range(1, self.window + 1))])


def _true_places(mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    places = np.empty(np.count_nonzero(mask), np.int32)
    filled = 0
    for first in range(0, len(mask), _CHUNK):
        found = mask[first : first + _CHUNK].nonzero()[0] + first
        places[filled : filled + len(found)] = found
        filled += len(found)
    return places
