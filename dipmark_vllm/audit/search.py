"""From a text to the replies that held its words. Memory depends on the text, and not on the log."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.audit.fingerprints import Fingerprinter
from dipmark_vllm.audit.lines import Line
from dipmark_vllm.audit.runs import RUN, letters_of
from dipmark_vllm.errors import DipmarkError

SHORTEST_MATCH = 72  # letters in a row, or about 16 words; shorter phrases are anyone's
MOST_REPLIES = 5  # wording that more replies hold is stock, and singles out none of them
MAX_LETTERS = 1_000_000

_BATCH_BYTES = 1 << 19
_LONGEST_SIEVE_BITS = 26

Places = NDArray[np.int64]


class Match(NamedTuple):
    line: Line
    share: float  # of the text's letters


class Stock(NamedTuple):
    """The wording of a text that many replies held. The count and the times are of its commonest run."""

    share: float
    replies: int
    first: datetime
    last: datetime


@dataclass
class Finding:
    is_too_short: bool
    matches: list[Match] = field(default_factory=list)
    stock: Stock | None = None


class Search:
    def __init__(self, fingerprinter: Fingerprinter, texts: Sequence[str]) -> None:
        letters = [letters_of(text) for text in texts]
        if sum(map(len, letters)) > MAX_LETTERS:
            raise DipmarkError(f"--find takes {MAX_LETTERS:,} letters at most. Split the file.")
        self._fingerprinter = fingerprinter
        by_text = [fingerprinter.of_every_run(each) for each in letters]
        self._lengths = [len(each) for each in letters]
        self._bounds = [0, *accumulate(map(len, by_text))]
        # A run's number is its place in `_wanted`, and `_run_at` has that number for each place in the texts.
        self._wanted, self._run_at = np.unique(np.concatenate(by_text), return_inverse=True)
        self._sieve = np.zeros(1 << min(len(self._wanted).bit_length() + 8, _LONGEST_SIEVE_BITS), bool)
        self._sieve[self._wanted.view(np.int64) & (len(self._sieve) - 1)] = True

        self._replies = np.zeros(len(self._wanted), np.int64)  # that hold each run
        self._first = np.full(len(self._wanted), np.inf)
        self._last = np.full(len(self._wanted), -np.inf)
        self._holders: dict[int, list[Line]] = defaultdict(list)  # until a run turns out to be stock
        self.searched = self.without_fingerprints = self.under_another_secret = 0

    def read(self, lines: Iterable[Line]) -> None:
        batch: list[Line] = []
        size = 0
        for line in lines:
            sealed = line.get("fingerprints")
            if sealed is None:
                self.without_fingerprints += line["tokens"] > 0
            elif not sealed:  # the reply was too short to have any
                self.searched += 1
            elif not self._fingerprinter.can_open(sealed):
                self.under_another_secret += 1
            else:
                batch.append(line)
                size += len(sealed)
                if size >= _BATCH_BYTES:
                    self._look_through(batch)
                    batch, size = [], 0
        if batch:
            self._look_through(batch)

    def findings(self) -> list[Finding]:
        """One for each text, with its best match first."""
        spans = zip(self._bounds, self._bounds[1:], self._lengths, strict=False)
        return [self._finding(self._run_at[start:end], length) for start, end, length in spans]

    def _look_through(self, lines: list[Line]) -> None:
        self.searched += len(lines)
        values, ends = self._fingerprinter.opened([line.pop("fingerprints") or b"" for line in lines])
        places = np.flatnonzero(self._sieve[values.view(np.int64) & (len(self._sieve) - 1)])
        runs = np.searchsorted(self._wanted, values[places]).clip(max=len(self._wanted) - 1)
        is_hit = self._wanted[runs] == values[places]
        if not is_hit.any():
            return
        owners = np.searchsorted(ends, places[is_hit], "right")
        # A reply that repeats itself counts once.
        owners, runs = np.divmod(np.unique(owners * len(self._wanted) + runs[is_hit]), len(self._wanted))
        times = np.array([line["time"].timestamp() for line in lines])[owners]
        np.add.at(self._replies, runs, 1)
        np.minimum.at(self._first, runs, times)
        np.maximum.at(self._last, runs, times)
        is_rare = self._replies[runs] <= MOST_REPLIES
        for owner, run in zip(owners[is_rare].tolist(), runs[is_rare].tolist(), strict=True):
            self._holders[run].append(lines[owner])

    def _finding(self, runs: Places, length: int) -> Finding:
        if length < SHORTEST_MATCH:
            return Finding(is_too_short=True)
        replies = self._replies[runs]
        is_stock = _covered(np.flatnonzero(replies > MOST_REPLIES), length)
        places_by_line: dict[int, tuple[Line, list[int]]] = {}
        for place in np.flatnonzero((replies > 0) & (replies <= MOST_REPLIES)).tolist():
            for line in self._holders[runs[place]]:
                places_by_line.setdefault(id(line), (line, []))[1].append(place)

        finding = Finding(is_too_short=False)
        for line, places in places_by_line.values():
            start, end = places[0], places[-1] + RUN
            # A run that is half stock is rare too, so stock letters count for no reply.
            is_shared = _covered(np.array(places) - start, end - start) & ~is_stock[start:end]
            if _longest_stretch(is_shared) >= SHORTEST_MATCH:
                finding.matches.append(Match(line, float(is_shared.sum() / length)))
        finding.matches.sort(key=lambda match: (-match.share, match.line["time"]))
        if _longest_stretch(is_stock) >= SHORTEST_MATCH:
            run = runs[replies.argmax()]
            first, last = (datetime.fromtimestamp(times[run], UTC) for times in (self._first, self._last))
            finding.stock = Stock(float(is_stock.mean()), int(replies.max()), first, last)
        return finding


def _covered(starts: Places, length: int) -> NDArray[np.bool_]:
    """Which letters lie in a run that begins at one of `starts`, which are distinct."""
    changes = np.zeros(length + 1, np.int8)
    changes[starts] += 1
    changes[starts + RUN] -= 1
    return np.cumsum(changes[:-1], dtype=np.int8) > 0


def _longest_stretch(flags: NDArray[np.bool_]) -> int:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return int(np.max(edges[1::2] - edges[::2], initial=0))
