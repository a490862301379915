"""Essays as people hand them in: a marked reply, perhaps edited, among other sentences."""

import random
import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.evaluation.generate import Reply
from benchmarks.evaluation.studies import SMALL
from benchmarks.texts import corpus
from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.repairs import REPAIRS
from dipmark_vllm.detect.rewriting import rewrite
from dipmark_vllm.keys.tokenizers.loading import load_tokenizer
from dipmark_vllm.measure.edits import (
    SENTENCE_END,
    Piece,
    first_sentences,
    followed,
    interleaved,
    joined,
    pasted,
    sentences,
    without_markdown,
)

THESAURUS = Path("/usr/share/mythes/th_en_US_v2.dat")  # Debian's mythes-en-us
MARKED_TOKENS = range(120, 201)
TUNING_EVERY = 5  # every fifth prompt and human piece is kept for tuning, and is in no published essay

_SWAPPED_WORDS = 1 / 20


class Essay(NamedTuple):
    key: int
    text: str
    is_marked: NDArray[np.bool_]  # for each character


Kind = Callable[[str, list[str], random.Random], list[Piece]]


def is_for_tuning(number: int) -> bool:
    return number % TUNING_EVERY == 0


def edited(reply: str, others: list[str], rng: random.Random) -> list[Piece]:
    """The reply loses its Markdown, has one word in 20 swapped, and has its sentences shuffled."""
    plain = without_markdown(reply)
    words = list(re.finditer(r"\S+", plain))
    swappable = [word for word in words if word[0] in _synonyms()]
    swapped = rng.sample(swappable, min(round(len(words) * _SWAPPED_WORDS), len(swappable)))
    for word in sorted(swapped, key=lambda word: -word.start()):
        plain = plain[: word.start()] + rng.choice(_synonyms()[word[0]]) + plain[word.end() :]
    shuffled = sentences(plain)
    rng.shuffle(shuffled)
    return pasted("".join(map(followed, shuffled)).rstrip(), others, rng)


KINDS = {"Pasted": pasted, "Edited": edited, "Interleaved": interleaved}


def essays(kind: Kind, replies: Sequence[Reply], others: Sequence[str], count: int) -> list[Essay]:
    """Up to `count` of them. Each has the start of one reply, among sentences from `others`."""
    tokenizer = load_tokenizer(SMALL)
    long_enough = [reply for reply in replies if len(reply.ids) >= MARKED_TOKENS.start]
    random.Random(0).shuffle(long_enough)
    made = []
    for reply in long_enough[:count]:
        rng = random.Random(reply.key)
        text = tokenizer.decode(reply.ids[: MARKED_TOKENS[-1]])
        if len(reply.ids) not in MARKED_TOKENS:
            text = _to_last_sentence_end(text)
        pieces = kind(text.strip(), _some_sentences(others, rng), rng)
        is_marked = np.concatenate([np.full(len(words), marked) for words, marked in pieces])
        made.append(Essay(reply.key, joined(pieces), is_marked))
    return made


def machine_texts(replies: Sequence[Reply], for_tuning: bool = False) -> list[str]:
    """Replies that are too short to be in an essay as its marked text. Each has a key of its own."""
    chosen = (reply for reply in replies if is_for_tuning(reply.prompt) == for_tuning)
    tokenizer = load_tokenizer(SMALL)
    return [tokenizer.decode(reply.ids) for reply in chosen if 25 < len(reply.ids) < MARKED_TOKENS.start]


def german_texts() -> list[str]:
    return [" ".join(text.split()) for text in corpus("German").split("\n\n") if len(text) > 400]


def plainly_typed(text: str) -> str:
    """Curly quotes would make the model read every essay twice, and the evaluation take twice as long."""
    return rewrite(text, CLEANING + REPAIRS)


def _to_last_sentence_end(text: str) -> str:
    ends = [match.start() for match in SENTENCE_END.finditer(text)]
    return text[: ends[-1]] if ends and ends[-1] > len(text) // 2 else text


def _some_sentences(texts: Sequence[str], rng: random.Random) -> list[str]:
    return first_sentences(map(plainly_typed, rng.sample(texts, len(texts))), load_tokenizer(SMALL))


@cache
def _synonyms() -> dict[str, list[str]]:
    """Single words for the first sense of each word of four letters or more."""
    lines = THESAURUS.read_text("utf-8").splitlines()
    synonyms = {}
    for line, senses in pairwise(lines[1:]):
        word = line.partition("|")[0]
        others = [other for other in senses.split("|")[1:] if other.isalpha() and other != word]
        if word.isalpha() and len(word) >= 4 and others:
            synonyms[word] = others
    return synonyms
