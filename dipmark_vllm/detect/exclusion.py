"""Taking a given text, such as a task sheet, out of another before that is scored."""

import hashlib
from collections.abc import Iterable

import numpy as np

from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.repairs import REPAIRS
from dipmark_vllm.detect.result import Excluded, Range
from dipmark_vllm.detect.rewriting import Edit, rewrite
from dipmark_vllm.detect.word_runs import run_hashes, words_of
from dipmark_vllm.errors import DipmarkError

MAX_EXCLUDED = 1_000_000  # characters

_RUN = 6  # words; shorter runs recur by chance
_OPENING = 80  # characters by which a result names the excluded text


class Exclusion:
    """A step of rewriting. It puts a blank line in the place of all wording that `text` has too."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_EXCLUDED:
            raise DipmarkError(f"the text to exclude is longer than the limit of {MAX_EXCLUDED:,} characters")
        self.text = rewrite(text, CLEANING)
        readings = {self.text, rewrite(self.text, REPAIRS)}
        self._runs = np.unique(np.concatenate([run_hashes(words_of(each).hashes, _RUN) for each in readings]))
        if not len(self._runs):
            raise DipmarkError(f"the text to exclude has fewer than {_RUN} words, so it would match nothing")
        self._sha256 = hashlib.sha256(self.text.encode()).hexdigest()
        self._opening = " ".join(self.text.split())[:_OPENING]

    def __call__(self, text: str) -> list[Edit]:
        words = words_of(text)
        runs = run_hashes(words.hashes, _RUN)
        is_shared = self._runs.take(self._runs.searchsorted(runs), mode="clip") == runs
        shared = merged((first, first + _RUN) for first in np.flatnonzero(is_shared).tolist())
        return [(int(words.starts[first]), int(words.ends[end - 1]), "\n\n") for first, end in shared]

    def described(self, spans: Iterable[Range]) -> Excluded:
        return Excluded(self._sha256, self._opening, merged(sorted(spans)))


def merged(ascending: Iterable[Range]) -> list[Range]:
    """Ranges that overlap or touch become one."""
    ranges: list[Range] = []
    for start, end in ascending:
        if ranges and start <= ranges[-1][1]:
            ranges[-1] = ranges[-1][0], max(ranges[-1][1], end)
        else:
            ranges.append((start, end))
    return ranges
