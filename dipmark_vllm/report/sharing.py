"""Finding the marked texts of a batch that have a passage in common, such as a task sheet.

A text's prints are hashes of its own wording. They tell nothing new to whoever has the text and its result.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from operator import length_hint

import numpy as np

from dipmark_vllm.detect.result import Detection
from dipmark_vllm.detect.texts import Pool, content_of
from dipmark_vllm.detect.word_runs import run_hashes, word_hashes
from dipmark_vllm.reading.record import Record

Checked = tuple[Record, Detection]

_RUN = 16  # words that make a passage, and no mere stock phrase
_PRINTS_A_TEXT = 512  # the lowest, so that two long texts keep the same ones of what they share
_SPARE_BITS = np.uint64(11)  # the page's JavaScript holds 53
_PRINTS_KEPT = 1 << 19
RESULTS_HELD = 1000
_LENGTH_HELD = 1 << 24


def prints_of(record: Record, result: Detection) -> list[int]:
    """Of the marked passages, or of all that was scored where the mark could not be located."""
    if result.verdict != "watermarked":
        return []
    runs = [run_hashes(words, _RUN) for words in _suspect_wording(record, result)]
    prints: list[int] = (np.unique(np.concatenate(runs))[:_PRINTS_A_TEXT] >> _SPARE_BITS).tolist()
    return prints


def _suspect_wording(record: Record, result: Detection) -> Iterator[np.ndarray]:
    content = content_of(record.text)
    if content is None and isinstance(record.text, Pool):  # some of its members are token ids
        yield from (_words(content_of(member)) for member in record.text.members)
        return
    assert isinstance(content, str | Sequence | np.ndarray)
    edges = [edge for passage in result.passages for edge in (passage.start, passage.end)]
    if not edges:
        gaps = result.excluded.spans if result.excluded else []
        edges = [0, *(edge for gap in gaps for edge in gap), len(content)]
    yield from (_words(content[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))


def _words(content: object) -> np.ndarray:
    return word_hashes(content) if isinstance(content, str) else np.array(content, np.uint32)


class SharedPassages:
    """How many files hold each print. When it is full, it forgets those that it has not met for longest."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, tuple[int, str]] = OrderedDict()  # how many files, and the latest

    def add(self, file: str, prints: Iterable[int]) -> None:
        """A file's texts come one after another, and count once."""
        for each in prints:
            files, latest = self._holders.pop(each, (0, None))
            self._holders[each] = files + (latest != file), file
        while len(self._holders) > _PRINTS_KEPT:
            self._holders.popitem(last=False)

    def others(self, prints: Iterable[int]) -> int | None:
        """How many other files hold the most widespread passage of a text that was added, if any do."""
        files, _ = max(filter(None, map(self._holders.get, prints)), default=(1, ""))
        return files - 1 or None


def with_sharing(checked: Iterable[Checked]) -> Iterator[Checked]:
    """Sets `shared_with`, and keeps the order. A marked result waits a while for those that come after it."""
    shared = SharedPassages()
    held: deque[tuple[Record, Detection, list[int]]] = deque()
    length = 0

    def is_waiting() -> bool:
        *_, prints = held[0]
        return bool(prints)

    def release() -> Checked:
        nonlocal length
        record, result, prints = held.popleft()
        length -= length_hint(record.text)
        result.shared_with = shared.others(prints)
        return record, result

    interruption = None
    try:
        for record, result in checked:
            if prints := prints_of(record, result):
                shared.add(record.file, prints)
            held.append((record, result, prints))
            length += length_hint(record.text)
            while held and (not is_waiting() or len(held) > RESULTS_HELD or length > _LENGTH_HELD):
                yield release()
    except (KeyboardInterrupt, Exception) as error:  # the results that are ready must not be lost
        interruption = error
    while held:
        yield release()
    if interruption:
        raise interruption


def count_sharing(checked: Iterable[Checked]) -> None:
    """`with_sharing`, for results that are all at hand."""
    deque(with_sharing(checked), maxlen=0)
