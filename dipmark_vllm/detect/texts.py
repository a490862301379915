"""What the detector can be given, and its limits."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from operator import length_hint
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect.exclusion import Exclusion
from dipmark_vllm.detect.result import Range
from dipmark_vllm.detect.rewriting import Edit
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models import Prompt

Ids = NDArray[np.uint32]
Content = str | Sequence[int] | NDArray[np.integer]
T = TypeVar("T")

MAX_LENGTH = 20_000_000  # characters, or token ids
TOO_LONG = f"the text is longer than the limit of {MAX_LENGTH:,} characters or token ids; split it"
BATCH_LENGTH = 1 << 19
MEMBER_GAP = "\n\n"

_BATCH_TEXTS = 1024


@dataclass(slots=True)
class Document:
    """A text, with what else is known about it."""

    content: Content
    prompt: Prompt | str | None = None  # only a model reads it
    formatting: Sequence[Edit] = ()  # turns the text of a file back into the Markdown of a chat
    warnings: Sequence[str] = ()  # what of that file was not read
    excluded: Exclusion | None = None  # wording that is taken out before scoring
    gaps: Sequence[Range] = ()  # where that wording stands, which the detector works out

    def __len__(self) -> int:
        return length_hint(self.content)


@dataclass(slots=True)
class Pool:
    """Texts that get one verdict together. Offsets count in `content`, which has them end to end."""

    members: Sequence[Content | Document]

    def __len__(self) -> int:
        return sum(map(length_hint, self.members))

    @property
    def starts(self) -> list[int]:
        """The offset of each member."""
        return [0, *accumulate(length_hint(member) + len(MEMBER_GAP) for member in self.members[:-1])]

    @property
    def content(self) -> str | None:
        """None unless every member is a text."""
        contents = [content_of(member) for member in self.members]
        texts = [content for content in contents if isinstance(content, str)]
        return MEMBER_GAP.join(texts) if len(texts) == len(contents) else None


Text = Content | Document | Pool


def content_of(text: object) -> object:
    return text.content if isinstance(text, Document | Pool) else text


def batched(
    items: Iterable[T], text_of: Callable[[T], object] = lambda item: item, limit: int = BATCH_LENGTH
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


def checked_ids(given: Any, vocabulary: int) -> Ids:
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if not isinstance(given, list | tuple | range | array):
        raise DipmarkError(f"expected a text or a list of token ids, not {type(given).__name__}")
    with suppress(TypeError, OverflowError):
        ids = np.frombuffer(array("I", given), np.uint32)
        if ids.max(initial=0) < vocabulary and bool not in set(map(type, given)):
            return ids
    at, wrong = next((at, token) for at, token in enumerate(given) if not _is_token(token, vocabulary))
    raise DipmarkError(
        f"token_ids[{at}] is {wrong!r:.40}, which is not a token: ids run from 0 to {vocabulary - 1}"
    )


def _is_token(value: object, vocabulary: int) -> bool:
    return (
        isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= int(value) < vocabulary
    )
