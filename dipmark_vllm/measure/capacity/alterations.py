"""The edits of each reply that a run gives to the detector."""

import json
import random
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.measure import edits
from dipmark_vllm.measure.capacity.observation import word_ends
from dipmark_vllm.measure.capacity.prompts import numbered_lines, read_text

DELETED_SHARE = 0.1
ALTERATIONS = {
    "excerpt": "Detected in an excerpt of half",
    "lost_markdown": "Detected without Markdown",
    "deleted_words": f"Detected with {DELETED_SHARE:.0%} of words deleted",
    "pasting": "Detected when pasted into human text",
    "interleaving": "Detected between human sentences",
}

_FEWEST_HUMAN_WORDS = edits.OTHER_TOKENS  # a word has at least about one token
_BLANK_LINE = re.compile(r"\n\s*\n")
_MIXINGS = {"pasting": edits.pasted, "interleaving": edits.interleaved}


def altered(reply: str, human: Sequence[str], tokenizer: Tokenizer) -> dict[str, str]:
    """The reply after each of ALTERATIONS, alike on every run. Mixing needs some `human` paragraphs."""
    rng = random.Random(reply)
    texts = {
        "excerpt": _excerpt(reply, rng),
        "lost_markdown": edits.without_markdown(reply),
        "deleted_words": edits.without_words(reply, DELETED_SHARE, rng.random),
    }
    if not human:
        return texts
    others = edits.first_sentences(rng.sample(human, min(len(human), edits.OTHER_TOKENS)), tokenizer)
    return texts | {name: edits.joined(mix(reply.strip(), others, rng)) for name, mix in _MIXINGS.items()}


def _excerpt(reply: str, rng: random.Random) -> str:
    """Half of its words, in one run."""
    ends = [0, *word_ends(reply)]
    kept = len(ends) // 2
    first = rng.randrange(len(ends) - kept)
    return reply[ends[first] : ends[first + kept]].strip()


def read_human(path: Path) -> list[str]:
    """Paragraphs: the field `text` of each line of a .jsonl file, and otherwise of plain text."""
    if path.suffix.lower() == ".jsonl":
        texts = [_text_of(line, f"{path}, line {number}") for number, line in numbered_lines(path)]
    else:
        texts = [read_text(path)]
    paragraphs = [
        " ".join(each.split()) for text in texts for each in _BLANK_LINE.split(text) if each.strip()
    ]
    if sum(len(word_ends(each)) for each in paragraphs) < _FEWEST_HUMAN_WORDS:
        raise DipmarkError(
            f"{path} has too little text to mix replies into: give {_FEWEST_HUMAN_WORDS:,} words."
        )
    return paragraphs


def _text_of(line: str, place: str) -> str:
    try:
        return json.loads(line)["text"].encode().decode()  # a lone surrogate is no text
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise DipmarkError(
            f'{place}: expected one JSON object a line, such as {{"text": "Hello"}}.'
        ) from None
