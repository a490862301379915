"""One reading of many texts, as one array of token ids."""

import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.detect.readings import ReadingName, Subject, steps_of
from dipmark_vllm.detect.rewriting import original_offsets
from dipmark_vllm.detect.sentences import sentence_edges
from dipmark_vllm.detect.texts import BATCH_LENGTH, MEMBER_GAP, Ids, batched
from dipmark_vllm.detect.token_kinds import Kinds, kinds_of

# A tokenizer takes one core and some 200 bytes a character for one string, so long ones go in pieces.
_PIECE = 1 << 15
_WORD_GAP = re.compile(r"(?<=\S) (?=\w)")


class Tokens:
    """The subjects' parts lie end to end in `ids`. A subject has one part, unless it is a pool."""

    def __init__(self, tokenizer: Tokenizer, subjects: Sequence[Subject], reading: ReadingName) -> None:
        self.tokenizer = tokenizer
        self.subjects = subjects
        self.reading = reading
        self._parts = [part for subject in subjects for part in subject.readings[reading]]
        self.ids, self._piece_starts, self._first_pieces = _encode(tokenizer, self._parts)
        self._first_parts = np.cumsum([0, *(len(subject.members) for subject in subjects)])
        # Both have one more entry, for the end.
        self.part_starts = self._piece_starts[self._first_pieces]
        self.subject_starts = self.part_starts[self._first_parts]

    @cached_property
    def kinds(self) -> Kinds:
        return kinds_of(self.tokenizer, self.ids)

    def member_starts(self, row: int) -> NDArray[np.intp]:
        """Where in `ids` each member of a subject starts, and then its end."""
        return self.part_starts[self._first_parts[row] : self._first_parts[row + 1] + 1]

    def sentence_edges(self, row: int) -> NDArray[np.integer]:
        """Where in `ids` each sentence of a subject starts, and then its end."""
        starts = self.member_starts(row)
        return starts[0] + sentence_edges(self.kinds[starts[0] : starts[-1]], starts - starts[0])

    def offsets(self, row: int, places: NDArray[np.integer]) -> list[int]:
        """Where the tokens at ascending `places` of `ids` start, in subject `row` as it was given."""
        members = self.subjects[row].members
        first_part = int(self._first_parts[row])
        later_starts = self.part_starts[first_part + 1 : first_part + len(members)]
        by_member = np.split(places, places.searchsorted(later_starts))
        offsets: list[int] = []
        member_start = 0
        for part, (member, own) in enumerate(zip(members, by_member, strict=True), first_part):
            if isinstance(member.content, str):
                in_part = self._characters(part, own)
                in_member = original_offsets(member.content, steps_of(self.reading, member), in_part)
            else:
                in_member = (own - self.part_starts[part]).tolist()
            offsets += [member_start + offset for offset in in_member]
            member_start += len(member) + len(MEMBER_GAP)
        return offsets

    def _characters(self, part: int, places: NDArray[np.integer]) -> list[int]:
        """Offsets slow a tokenizer down, so only the pieces that hold one of `places` are encoded again."""
        text = self._parts[part]
        assert isinstance(text, str)
        pieces = list(_pieces(text))
        characters_before = np.cumsum([0, *map(len, pieces)]).tolist()
        piece_starts = self._piece_starts[self._first_pieces[part] : self._first_pieces[part + 1] + 1]
        cuts = places.searchsorted(piece_starts)
        starts = [len(text)] * len(places)  # one past the last token is the end
        for numbers in batched(np.flatnonzero(np.diff(cuts)).tolist(), pieces.__getitem__, 4 * _PIECE):
            wanted = [pieces[number] for number in numbers]
            encodings: list[Any] = self.tokenizer.encode_batch(wanted, add_special_tokens=False)
            for number, encoding in zip(numbers, encodings, strict=True):
                inside = slice(cuts[number], cuts[number + 1])
                tokens = (places[inside] - piece_starts[number]).tolist()
                starts[inside] = [characters_before[number] + encoding.token_to_chars(at)[0] for at in tokens]
        return starts


def _encode(tokenizer: Tokenizer, parts: list[str | Ids]) -> tuple[Ids, NDArray[np.intp], NDArray[np.intp]]:
    """All ids, where each piece starts among them, and which piece each part starts with."""
    ids = array("I")
    piece_starts = []
    part_of_piece = []
    for group in batched(_numbered_pieces(parts), itemgetter(1), 2 * BATCH_LENGTH):
        texts = [piece for _, piece in group if isinstance(piece, str)]
        encodings = iter(tokenizer.encode_batch_fast(texts, add_special_tokens=False))
        for number, piece in group:
            piece_starts.append(len(ids))
            part_of_piece.append(number)
            if isinstance(piece, str):
                ids.fromlist(next(encodings).ids)
            else:
                ids.frombytes(piece.tobytes())
    first_pieces = np.searchsorted(part_of_piece, np.arange(len(parts) + 1))
    return np.frombuffer(ids, np.uint32), np.array([*piece_starts, len(ids)]), first_pieces


def _numbered_pieces(parts: list[str | Ids]) -> Iterator[tuple[int, str | Ids]]:
    for number, part in enumerate(parts):
        if len(part) > 2 * _PIECE and isinstance(part, str):
            yield from ((number, piece) for piece in _pieces(part))
        else:
            yield number, part


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space between two words, where tokenizers cut too."""
    start = 0
    while len(text) - start > 2 * _PIECE:
        gap = _WORD_GAP.search(text, start + _PIECE, start + 2 * _PIECE)
        end = gap.start() if gap else start + 2 * _PIECE
        yield text[start:end]
        start = end
    yield text[start:]
