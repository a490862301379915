"""What people do to a reply before anyone checks it. `dipmark capacity` and the evaluation share these."""

import random
import re
from collections.abc import Callable, Iterable

from tokenizers import Tokenizer

OTHER_TOKENS = 800  # of other writers' sentences, around a reply
SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<![\d.]\.)(?<![A-Z]\.)(?<![A-Z][a-z]\.) +|(?<=[.!?][\"”]) +|(?<!\s)\s*\n\s*|\n\s*"
)

# Chinese and Japanese have no spaces, so each of their characters is a word, as in a word processor.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
WORD = re.compile(rf" ?(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")  # with the space before it

_MARKDOWN = re.compile(r"^[ \t]*(?:#+|[-*+]|\d+\.) +|\*\*|`+", re.MULTILINE)

Piece = tuple[str, bool]  # some text, and whether it is marked


def without_markdown(text: str) -> str:
    return _MARKDOWN.sub("", text)


def without_words(text: str, share: float, uniform: Callable[[], float]) -> str:
    """Each word goes with a chance of `share`."""
    return WORD.sub(lambda match: "" if uniform() < share else match[0], text)


def pasted(reply: str, others: list[str], rng: random.Random) -> list[Piece]:
    at = rng.randrange(len(others) + 1)
    return [(" ".join(others[:at]) + "\n\n", False), (reply, True), ("\n\n" + " ".join(others[at:]), False)]


def interleaved(reply: str, others: list[str], rng: random.Random) -> list[Piece]:
    """Each marked sentence is followed by another writer's."""
    marked = sentences(reply)
    at = rng.randrange(max(len(others) - len(marked), 0) + 1)
    pieces = [(followed(sentence), False) for sentence in others[:at]]
    for number, sentence in enumerate(marked, at):
        pieces.append((followed(sentence), True))
        pieces += [(followed(other), False) for other in others[number : number + 1]]
    return pieces + [(followed(sentence), False) for sentence in others[at + len(marked) :]]


def joined(pieces: Iterable[Piece]) -> str:
    return "".join(words for words, _ in pieces)


def sentences(text: str) -> list[str]:
    return [sentence for sentence in SENTENCE_END.split(text) if sentence]


def followed(sentence: str) -> str:
    """A heading or a list's item keeps its own line."""
    return sentence + (" " if sentence.rstrip('"”').endswith((".", "!", "?")) else "\n")


def first_sentences(texts: Iterable[str], tokenizer: Tokenizer) -> list[str]:
    """As many as reach OTHER_TOKENS, or else all."""
    chosen, tokens = [], 0
    for text in texts:
        for sentence in sentences(text):
            chosen.append(sentence)
            tokens += len(tokenizer.encode(f" {sentence}").ids)
            if tokens >= OTHER_TOKENS:
                return chosen
    return chosen
