"""The few ways in which a text is read. They are chosen without a key, so each costs one comparison."""

from operator import length_hint
from typing import Literal, NamedTuple

from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.lookalikes import is_disguised
from dipmark_vllm.detect.repairs import REPAIRS
from dipmark_vllm.detect.rewriting import Step, rewrite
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


def read(text: Text, vocabulary: int) -> Subject:
    """Raises DipmarkError where `text` is neither a text nor token ids."""
    if length_hint(text) > MAX_LENGTH:
        raise DipmarkError(TOO_LONG)
    given = text.members if isinstance(text, Pool) else [text]
    members = [member if isinstance(member, Document) else Document(member) for member in given]
    if not members:
        raise DipmarkError("the pool has no members")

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
    return Subject(members, readings)


def steps_of(reading: ReadingName, member: Document) -> tuple[Step, ...]:
    """What turns a member's text into its part of a reading."""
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
    return rewrite(member.content, steps_of("formatted", member))
