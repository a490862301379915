"""Changing a text in steps, and mapping offsets back through them."""

from collections.abc import Callable, Iterable, Sequence
from io import StringIO

Edit = tuple[int, int, str]  # start, end, replacement
Step = Callable[[str], Iterable[Edit]]  # its edits ascend and do not overlap


def rewrite(text: str, steps: Sequence[Step]) -> str:
    for step in steps:
        if edits := step(text):  # most steps see at once that they have nothing to do
            text = _edited(text, edits)
    return text


def original_offsets(text: str, steps: Sequence[Step], offsets: Sequence[int]) -> list[int]:
    """Where ascending `offsets` into `rewrite(text, steps)` lie in `text`."""
    if not steps or not offsets:
        return list(offsets)
    step, later = steps[0], steps[1:]
    edits = step(text)
    if not edits:
        return original_offsets(text, later, offsets)
    return _before_edits(original_offsets(_edited(text, edits), later, offsets), step(text))


def _edited(text: str, edits: Iterable[Edit]) -> str:
    result = StringIO(newline="")
    kept = None
    for start, end, replacement in edits:
        result.write(text[kept:start])
        result.write(replacement)
        kept = end
    if kept is None:
        return text
    result.write(text[kept:])
    return result.getvalue()


def _before_edits(offsets: list[int], edits: Iterable[Edit]) -> list[int]:
    mapped: list[int] = []
    growth = 0  # of the text, from the edits so far
    for start, end, replacement in edits:
        new_end = start + growth + len(replacement)
        while len(mapped) < len(offsets) and offsets[len(mapped)] < new_end:
            mapped.append(min(offsets[len(mapped)] - growth, end))
        if len(mapped) == len(offsets):
            break
        growth = new_end - end
    return mapped + [offset - growth for offset in offsets[len(mapped) :]]
