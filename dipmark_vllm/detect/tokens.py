"""One reading of many texts, as one array of token ids."""

import re
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.detect.encoding import encoder_of
from dipmark_vllm.detect.readings import ReadingName, Subject, steps_of
from dipmark_vllm.detect.rewriting import original_offsets
from dipmark_vllm.detect.sentences import sentence_edges
from dipmark_vllm.detect.texts import BATCH_LENGTH, MEMBER_GAP, Ids, batched
from dipmark_vllm.detect.token_kinds import Kinds, kinds_of, spellings_of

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
        self._first_parts = [0, *accumulate(len(subject.members) for subject in subjects)]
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
        first_part = self._first_parts[row]
        later_starts = self.part_starts[first_part + 1 : first_part + len(members)]
        cuts = [0, *places.searchsorted(later_starts).tolist(), len(places)]
        by_member = (places[start:end] for start, end in pairwise(cuts))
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
        """Only the pieces that hold one of `places` are looked at."""
        text = self._parts[part]
        assert isinstance(text, str)
        piece_starts = self._piece_starts[self._first_pieces[part] : self._first_pieces[part + 1] + 1]
        cuts = places.searchsorted(piece_starts).tolist()
        starts: list[int] = []
        characters_before = 0
        for number, piece in enumerate(_pieces(text)):
            first, end = piece_starts[number : number + 2]
            if tokens := (places[cuts[number] : cuts[number + 1]] - first).tolist():
                in_piece = _token_starts(self.tokenizer, piece, self.ids[first:end], tokens)
                starts += [characters_before + start for start in in_piece]
            characters_before += len(piece)
        return starts + [len(text)] * (len(places) - len(starts))  # one past the last token is the end


def _token_starts(tokenizer: Tokenizer, text: str, ids: Ids, tokens: list[int]) -> list[int]:
    """Offsets slow a tokenizer down, so it is asked only where the tokens' spellings do not make the text."""
    spellings = spellings_of(tokenizer, ids)
    if "\ufffd" not in text and "".join(spellings) == text:  # part of a character is spelt U+FFFD too
        starts = [0, *accumulate(map(len, spellings))]
        return [starts[at] for at in tokens]
    encodings: list[Any] = tokenizer.encode_batch([text], add_special_tokens=False)  # frees the GIL
    return [encodings[0].token_to_chars(at)[0] for at in tokens]


def _encode(tokenizer: Tokenizer, parts: list[str | Ids]) -> tuple[Ids, NDArray[np.intp], NDArray[np.intp]]:
    """All ids, where each piece starts among them, and which piece each part starts with."""
    ids = array("I")
    piece_starts = []
    part_of_piece = []
    for group in batched(_numbered_pieces(parts), itemgetter(1), 2 * BATCH_LENGTH):
        texts = [piece for _, piece in group if isinstance(piece, str)]
        encodings = iter(encoder_of(tokenizer).encode(texts))
        for number, piece in group:
            piece_starts.append(len(ids))
            part_of_piece.append(number)
            ids.frombytes((next(encodings) if isinstance(piece, str) else piece).tobytes())
    first_pieces = np.array(part_of_piece).searchsorted(np.arange(len(parts) + 1))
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
