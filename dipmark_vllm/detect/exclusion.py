"""Taking a given text, such as a task sheet, out of another before that is scored."""

import hashlib
import textwrap
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.repairs import REPAIRS
from dipmark_vllm.detect.result import Excluded, Range
from dipmark_vllm.detect.rewriting import Edit, rewrite
from dipmark_vllm.detect.word_runs import run_hashes, word_hashes, word_spans
from dipmark_vllm.errors import DipmarkError

MAX_EXCLUDED = 1_000_000  # characters

_RUN = 6  # words; shorter runs recur by chance
_OPENING = 80  # characters by which a result names the excluded text


class Exclusion:
    """Finds the wording that another text has in common with `text`."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_EXCLUDED:
            raise DipmarkError(f"the text to exclude is longer than the limit of {MAX_EXCLUDED:,} characters")
        self.text = rewrite(text, CLEANING)
        readings = {self.text, rewrite(self.text, REPAIRS)}
        self._runs = np.unique(np.concatenate([run_hashes(word_hashes(each), _RUN) for each in readings]))
        if not len(self._runs):
            raise DipmarkError(f"the text to exclude has fewer than {_RUN} words, so it would match nothing")
        self._sha256 = hashlib.sha256(self.text.encode()).hexdigest()
        self._opening = textwrap.wrap(" ".join(self.text.split())[: 2 * _OPENING], _OPENING)[0]

    def spans_in(self, text: str) -> list[Range]:
        runs = run_hashes(word_hashes(text), _RUN)
        is_shared = self._runs.take(self._runs.searchsorted(runs), mode="clip") == runs
        shared = merged((first, first + _RUN) for first in np.flatnonzero(is_shared).tolist())
        words_needed = shared[-1][1] if shared else 0
        edges = np.fromiter(chain.from_iterable(word_spans(text)), np.uint32, 2 * words_needed)
        return [(edges.item(2 * first), edges.item(2 * end - 1)) for first, end in shared]

    def described(self, spans: list[Range]) -> Excluded:
        return Excluded(self._sha256, self._opening, spans)


def blanked(gaps: Sequence[Range], formatting: Sequence[Edit] = ()) -> list[Edit]:
    """Edits that put a blank line in each gap, with those of `formatting` that reach into none."""
    ends = [end for _, end in gaps]

    def is_clear(start: int, end: int) -> bool:
        following = bisect_right(ends, start)
        return following == len(gaps) or end <= gaps[following][0]

    kept = [(start, end, new) for start, end, new in formatting if is_clear(start, end)]
    return sorted([*kept, *((start, end, "\n\n") for start, end in gaps)], key=lambda edit: edit[:2])


def merged(ascending: Iterable[Range]) -> list[Range]:
    """Ranges that overlap or touch become one."""
    ranges: list[Range] = []
    for start, end in ascending:
        if ranges and start <= ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], end)
        else:
            ranges.append((start, end))
    return ranges
