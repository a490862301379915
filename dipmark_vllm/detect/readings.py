"""The few ways in which a text is read. They are chosen without a key, so each costs one comparison."""

from dataclasses import replace
from functools import cache
from operator import length_hint
from typing import Literal, NamedTuple

from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.exclusion import Exclusion, blanked, merged
from dipmark_vllm.detect.lookalikes import is_disguised
from dipmark_vllm.detect.repairs import REPAIRS
from dipmark_vllm.detect.result import Excluded, Range
from dipmark_vllm.detect.rewriting import Step, original_offsets, rewrite
from dipmark_vllm.detect.texts import MAX_LENGTH, TOO_LONG, Document, Ids, Pool, Text, checked_ids
from dipmark_vllm.errors import DipmarkError

ReadingName = Literal["first", "repaired", "formatted"]
READINGS: tuple[ReadingName, ...] = ("first", "repaired", "formatted")

DISGUISE_WARNING = (
    "Some letters were swapped for look-alikes from another alphabet, which is a sign of tampering. "
    "The text was also checked with them restored."
)


class Subject(NamedTuple):
    """What gets one verdict: a text, or the members of a pool."""

    members: list[Document]
    readings: dict[ReadingName, list[str | Ids]]  # the distinct ones, each with a part for every member
    is_pool: bool

    def warnings(self) -> list[str]:
        warnings = [warning for member in self.members for warning in member.warnings]
        if "repaired" in self.readings:
            texts = (part for part in self.readings["first"] if isinstance(part, str))
            if any(map(is_disguised, texts)):
                warnings.append(DISGUISE_WARNING)
        return list(dict.fromkeys(warnings))

    def excluded(self) -> Excluded | None:
        exclusion = self.members[0].excluded
        if exclusion is None:
            return None
        placed = zip(Pool(self.members).starts, self.members, strict=True)
        spans = [(offset + start, offset + end) for offset, member in placed for start, end in member.gaps]
        return exclusion.described(spans)


def read(text: Text, vocabulary: int) -> Subject:
    """Raises DipmarkError where `text` is neither a text nor token ids."""
    if length_hint(text) > MAX_LENGTH:
        raise DipmarkError(TOO_LONG)
    given = text.members if isinstance(text, Pool) else [text]
    members = [member if isinstance(member, Document) else Document(member) for member in given]
    if not members:
        raise DipmarkError("the pool has no members")
    if any(member.excluded is not members[0].excluded for member in members):
        raise DipmarkError("the members of a pool must all have the same Exclusion")
    members = [member if member.excluded is None else _with_gaps(member) for member in members]

    first = [_first_reading(member, vocabulary) for member in members]
    readings: dict[ReadingName, list[str | Ids]] = {"first": first}
    repaired = [rewrite(part, REPAIRS) if isinstance(part, str) else part for part in first]
    # Lists compare the very same array of ids as equal, without looking inside.
    if repaired != first:
        readings["repaired"] = repaired
    if any(member.formatting for member in members):
        readings["formatted"] = [
            _formatted(member, part) for member, part in zip(members, repaired, strict=True)
        ]
    return Subject(members, readings, isinstance(text, Pool))


def steps_of(reading: ReadingName, member: Document) -> tuple[Step, ...]:
    """What turns a member's text into its part of a reading."""
    edits = member.formatting if reading == "formatted" else ()
    if member.gaps:
        edits = blanked(member.gaps, edits)
    undoing = CLEANING if reading == "first" else CLEANING + REPAIRS
    return (lambda _: edits, *undoing) if edits else undoing


def _first_reading(member: Document, vocabulary: int) -> str | Ids:
    if isinstance(member.content, str):
        return rewrite(member.content, steps_of("first", member))
    return checked_ids(member.content, vocabulary)


def _formatted(member: Document, repaired: str | Ids) -> str | Ids:
    if not member.formatting or not isinstance(member.content, str):
        return repaired
    _check_formatting(member)
    return rewrite(member.content, steps_of("formatted", member))


def _check_formatting(member: Document) -> None:
    edges = [0, *(edge for start, end, _ in member.formatting for edge in (start, end)), len(member)]
    if edges != sorted(edges):
        raise DipmarkError("the edits in its formatting must ascend, within the text")
    if sum(len(inserted) for _, _, inserted in member.formatting) > MAX_LENGTH:
        raise DipmarkError(TOO_LONG)


def _with_gaps(member: Document) -> Document:
    """What matches in one reading is taken out of all, so that none scores what the result calls excluded."""
    if not isinstance(member.excluded, Exclusion):
        raise DipmarkError(f"`excluded` must be an Exclusion, not {type(member.excluded).__name__}")
    if not isinstance(member.content, str):
        raise DipmarkError("a text cannot be excluded from token ids; give the text itself")
    _check_formatting(member)
    spans: list[Range] = []
    spans_in = cache(member.excluded.spans_in)  # the readings are often the same text
    for steps in {steps_of(reading, member) for reading in READINGS}:
        matches = spans_in(rewrite(member.content, steps))
        offsets = original_offsets(member.content, steps, [edge for match in matches for edge in match])
        spans += ((start, end) for start, end in zip(offsets[::2], offsets[1::2], strict=True) if start < end)
    return replace(member, gaps=merged(sorted(spans)))
