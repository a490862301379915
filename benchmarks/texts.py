"""Human and marked texts for the benchmarks and the tests."""

import random
import sysconfig
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.scheme import Watermark, keyed_values

FORTUNES = Path("/usr/share/games/fortunes")  # Debian's fortunes and fortunes-{pl,de,ru,zh}
_FORTUNES = {"English": "*", "Polish": "pl/*", "German": "de/*", "Russian": "ru/*", "Chinese": "chinese"}
_CHINESE = {"chinese", "song100", "tang300"}
CORPORA = (*_FORTUNES, "code", "logs", "boilerplate")
_CORPUS_LENGTH = 3_000_000
_FOOTER = (
    "This message and its attachments are confidential and meant only for the person named above. If it "
    "reached you by mistake, please tell the sender and delete every copy. "
)


class MissingCorpus(Exception):
    """Its message says what to install."""


@cache
def corpus(name: str) -> str:
    """One of CORPORA, as one string."""
    rng = random.Random(0)
    if name == "logs":
        return "".join(
            f"2026-03-{n // 900 % 28 + 1:02} 10:{n // 60 % 60:02}:{n % 60:02} {rng.choice(['INFO', 'WARN'])} "
            f"10.0.{rng.randrange(4)}.{rng.randrange(256)} GET /api/{rng.choice(['users', 'orders'])}/"
            f"{rng.randrange(10_000)} {rng.choice([200, 200, 404])} in {rng.randrange(300)} ms\n"
            for n in range(30_000)
        )
    if name == "boilerplate":
        return "".join(
            f"Invoice {rng.randrange(10**6)} is attached.\n\n{_FOOTER * 2}\n\n" for _ in range(6000)
        )
    if name == "code":
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    else:
        files = [
            file
            for file in sorted(FORTUNES.glob(_FORTUNES[name]))
            if file.is_file()
            and file.suffix not in (".dat", ".u8")
            and (file.name in _CHINESE) == (name == "Chinese")
        ]
    if not files:
        raise MissingCorpus("Debian's packages fortunes, fortunes-pl, -de, -ru and -zh")
    text = "".join(file.read_text("utf-8", "replace") for file in files)
    return text.replace("\n%\n", "\n\n")[:_CORPUS_LENGTH]


@cache
def word_tokens(tokenizer: Tokenizer) -> NDArray[np.int64]:
    """Ids of whole words after a space, so that any run of them survives decoding and encoding."""
    words = [tokenizer.decode([id_]) for id_ in range(min(tokenizer.get_vocab_size(), 12_000))]
    ids = [
        id_ for id_, word in enumerate(words) if word[:1] == " " and word[1:].isascii() and word[1:].isalpha()
    ]
    return np.array(
        [id_ for id_ in ids if tokenizer.encode(words[id_], add_special_tokens=False).ids == [id_]]
    )


def marked_ids(
    watermark: Watermark,
    vocabulary: NDArray[np.int64],
    shape: tuple[int, int],
    free: float = 0.6,
    seed: int = 0,
) -> NDArray[np.int64]:
    """Simulated replies [texts, tokens]. A share `free` of the steps takes the greenest of four tokens."""
    rng, window, (texts, tokens) = np.random.default_rng(seed), watermark.window, shape
    ids = rng.choice(vocabulary, shape)
    for at in range(window, tokens):
        options = rng.choice(vocabulary, (texts, 4))
        h = keyed_values(watermark.secret, ids[:, at - window : at].repeat(4, axis=0), options.ravel())
        greenest = options[np.arange(texts), watermark.green(h).reshape(texts, 4).argmax(axis=1)]
        ids[:, at] = np.where(rng.random(texts) < free, greenest, ids[:, at])
    return ids
