"""The passages of a text whose verdict is already `watermarked`: runs of sentences that carry the mark."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.locating import marked_sentences
from dipmark_vllm.detect.result import Passage, Range
from dipmark_vllm.detect.scoring import Scores, Scoring
from dipmark_vllm.detect.texts import Document, Pool

_LONG_SENTENCE = 16  # tokens
_LEAST_SCORED = 0.25
_LEAST_Z_SCORE = 1.0  # of its strongest sentence, or a passage would rest on its neighbours alone


class _Sentence(NamedTuple):
    """Its offsets count within its member."""

    member: int
    start: int
    end: int
    z_score: float


@dataclass(slots=True)
class _Run:
    start: int
    end: int
    strongest: _Sentence


def passages(scoring: Scoring, scores: Scores, row: int, key_id: str) -> list[Passage]:
    evidence = scores.counted if scores.is_by_count[row] else scores.weighted
    subject = scoring.tokens.subjects[row]
    member_starts = Pool(subject.members).starts
    found = []
    for run in _runs(_sentences(scoring, evidence, row, member_starts)):
        strongest = run.strongest
        member, shift = subject.members[strongest.member], member_starts[strongest.member]
        start, end = _trimmed(member, run.start, run.end)
        first, last = _trimmed(member, strongest.start, strongest.end)
        passage = Passage(
            shift + start, shift + end, key_id, (shift + first, shift + last), strongest.z_score
        )
        if start < end and strongest.z_score >= _LEAST_Z_SCORE:
            found.append(replace(passage, member=strongest.member) if subject.is_pool else passage)
    return found


def _sentences(
    scoring: Scoring, evidence: Evidence, row: int, member_starts: list[int]
) -> Iterator[_Sentence]:
    """Those that carry the mark, in order."""
    tokens = scoring.tokens
    edges = tokens.sentence_edges(row)
    scored_edges = scoring.positions.places.searchsorted(edges.astype(np.int32))
    excess, variances = evidence.excess(scored_edges[:-1], scored_edges[1:])
    style = None if scoring.style is None else scoring.style.log_ratios[row]
    lengths, scored = np.diff(edges), np.diff(scored_edges)
    # A sentence that repeats an earlier one is not scored, so nothing shows it to be marked.
    is_a_repeat = (lengths >= _LONG_SENTENCE) & (scored < _LEAST_SCORED * lengths)
    shown = np.flatnonzero(marked_sentences(excess, variances, scored, style) & ~is_a_repeat)

    z_scores = (excess / np.sqrt(np.maximum(variances, 1e-9)))[shown].round(1).tolist()
    offsets = tokens.offsets(row, np.column_stack([edges[shown], edges[shown + 1]]).ravel())
    numbers = (tokens.member_starts(row).searchsorted(edges[shown], "right") - 1).tolist()
    for number, start, end, z_score in zip(numbers, offsets[::2], offsets[1::2], z_scores, strict=True):
        member, shift = tokens.subjects[row].members[number], member_starts[number]
        start, end = start - shift, end - shift
        # Excluded text became a blank line, so it can only lie at the end of a sentence.
        next_gap = bisect_left(member.gaps, (start,))
        limit = member.gaps[next_gap][0] if next_gap < len(member.gaps) else len(member.content)
        yield _Sentence(number, start, min(end, limit), z_score)


def _runs(sentences: Iterable[_Sentence]) -> Iterator[_Run]:
    run = None
    for sentence in sentences:
        if run and (run.strongest.member, run.end) == (sentence.member, sentence.start):
            run.end = sentence.end
            if sentence.z_score > run.strongest.z_score:
                run.strongest = sentence
        else:
            if run:
                yield run
            run = _Run(sentence.start, sentence.end, sentence)
    if run:
        yield run


def _trimmed(member: Document, start: int, end: int) -> Range:
    if not isinstance(member.content, str):
        return start, end
    words = member.content[start:end]
    return start + len(words) - len(words.lstrip()), start + len(words.rstrip())
