"""The few ways in which a text is read. They are chosen without a key, so each costs one comparison."""

from collections.abc import Iterator
from operator import length_hint
from typing import Literal, NamedTuple

from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.exclusion import Exclusion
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

    def warnings(self) -> list[str]:
        warnings = [warning for member in self.members for warning in member.warnings]
        if "repaired" in self.readings:
            texts = (part for part in self.readings["first"] if isinstance(part, str))
            if any(map(is_disguised, texts)):
                warnings.append(DISGUISE_WARNING)
        return list(dict.fromkeys(warnings))

    def excluded(self) -> Excluded | None:
        """All that any reading left out."""
        exclusion = self.members[0].excluded
        if exclusion is None:
            return None
        return exclusion.described(
            (offset + start, offset + end)
            for offset, member in zip(Pool(self.members).starts, self.members, strict=True)
            for reading in self.readings
            for start, end in _excluded_spans(reading, member, exclusion)
        )


def read(text: Text, vocabulary: int) -> Subject:
    """Raises DipmarkError where `text` is neither a text nor token ids."""
    if length_hint(text) > MAX_LENGTH:
        raise DipmarkError(TOO_LONG)
    given = text.members if isinstance(text, Pool) else [text]
    members = [member if isinstance(member, Document) else Document(member) for member in given]
    if not members:
        raise DipmarkError("the pool has no members")
    exclusion = members[0].excluded
    if any(member.excluded is not exclusion for member in members):
        raise DipmarkError("the members of a pool must all have the same Exclusion")

    first = [_first_reading(member.content, vocabulary) for member in members]
    readings: dict[ReadingName, list[str | Ids]] = {"first": first}
    repaired = [rewrite(part, REPAIRS) if isinstance(part, str) else part for part in first]
    # Lists compare the very same array of ids as equal, without looking inside.
    if repaired != first:
        readings["repaired"] = repaired
    if any(member.formatting for member in members):
        readings["formatted"] = [
            _formatted(member, part) for member, part in zip(members, repaired, strict=True)
        ]
    if exclusion is not None:
        readings = {name: [_without(exclusion, part) for part in parts] for name, parts in readings.items()}
    return Subject(members, readings)


def steps_of(reading: ReadingName, member: Document) -> tuple[Step, ...]:
    """What turns a member's text into its part of a reading."""
    undoing = _undoing(reading, member)
    return undoing if member.excluded is None else (*undoing, member.excluded)


def _undoing(reading: ReadingName, member: Document) -> tuple[Step, ...]:
    if reading == "first":
        return CLEANING
    if reading == "repaired":
        return CLEANING + REPAIRS
    return (lambda _: member.formatting, *CLEANING, *REPAIRS)


def _first_reading(content: object, vocabulary: int) -> str | Ids:
    return rewrite(content, CLEANING) if isinstance(content, str) else checked_ids(content, vocabulary)


def _formatted(member: Document, repaired: str | Ids) -> str | Ids:
    if not member.formatting or not isinstance(member.content, str):
        return repaired
    edges = [0, *(edge for start, end, _ in member.formatting for edge in (start, end)), len(member.content)]
    if edges != sorted(edges):
        raise DipmarkError("the edits in its formatting must ascend, within the text")
    if sum(len(inserted) for _, _, inserted in member.formatting) > MAX_LENGTH:
        raise DipmarkError(TOO_LONG)
    return rewrite(member.content, _undoing("formatted", member))


def _without(exclusion: Exclusion, part: str | Ids) -> str:
    if not isinstance(exclusion, Exclusion):
        raise DipmarkError(f"`excluded` must be an Exclusion, not {type(exclusion).__name__}")
    if not isinstance(part, str):
        raise DipmarkError("a text cannot be excluded from token ids; give the text itself")
    return rewrite(part, [exclusion])


def _excluded_spans(reading: ReadingName, member: Document, exclusion: Exclusion) -> Iterator[Range]:
    assert isinstance(member.content, str)
    steps = _undoing(reading, member)
    edges = [edge for start, end, _ in exclusion(rewrite(member.content, steps)) for edge in (start, end)]
    offsets = original_offsets(member.content, steps, edges)
    return zip(offsets[::2], offsets[1::2], strict=True)
