"""Texts to token ids. Bulk work goes to `fastokens`, wherever it is seen to agree with the key's tokenizer.

A wrong id is a missed mark. So the two are compared on awkward texts when `fastokens` is loaded, on each
character before the first text that has it, and on excerpts of the texts themselves for as long as it runs.
"""

import json
import random
import threading
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.detect.texts import Ids
from dipmark_vllm.keys.tokenizers.fingerprint import SAMPLES

BULK = 1 << 20  # characters; by then the tokenizer has taken about as long as `fastokens` takes to load

_CHECK_EVERY = 1 << 16  # characters
_EXCERPT = 500
_CHARACTERS = 0x20000  # beyond lie rare ideographs and private use, too many to compare
_UNTRIED, _AGREED, _DISPUTED = range(3)
_SCRAPS = [*"aB1.'/_ \t\r\n", "  ", "\n\n", "'s", "'LL", " the", "2027", "é", "e\u0301", "’", "你", "🙂"]


class Encoder:
    """It is safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.fast: Any = None
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._length = 0  # of all texts so far
        self._next_check = BULK
        self._characters = np.append(np.full(_CHARACTERS, _UNTRIED, np.uint8), np.uint8(_DISPUTED))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        fast = self._checked_on(texts)
        if fast is None:
            return self._plainly(texts)
        ids = self._quickly(fast, texts)
        if disputed := self._disputed(fast, texts):
            for number, own in zip(disputed, self._plainly([texts[n] for n in disputed]), strict=True):
                ids[number] = own
        return ids

    def _checked_on(self, texts: Sequence[str]) -> Any:
        """The fast tokenizer, once there is enough work for it, and until it first gets a text wrong."""
        with self._lock:
            is_first_check = self._next_check == BULK
            excerpts = []
            for text in texts:
                self._length += len(text)
                if self._length >= self._next_check:
                    excerpts.append(text[-_EXCERPT:])
                    self._next_check = self._length + _CHECK_EVERY
            if excerpts and is_first_check:
                self.fast = _load(self._tokenizer)
                excerpts += _awkward_texts(self._tokenizer)
            if excerpts and self.fast is not None and not all(self._agreements(self.fast, excerpts)):
                self.fast = None
            return self.fast

    def _disputed(self, fast: Any, texts: Sequence[str]) -> list[int]:
        """The texts with a character that the two treat differently, as versions of Unicode may."""
        numbers = [number for number, text in enumerate(texts) if not text.isascii()]
        if not numbers:
            return []
        codes = np.frombuffer("".join(texts[number] for number in numbers).encode("utf-32-le"), "<u4")
        (places,) = (codes > 0x7F).nonzero()
        codes = codes[places]
        if untried := list(set(codes[self._states(codes) == _UNTRIED].tolist())):
            agreements = self._agreements(fast, [_in_contexts(chr(code)) for code in untried])
            self._characters[untried] = np.where(agreements, _AGREED, _DISPUTED)
        if not len(places := places[self._states(codes) == _DISPUTED]):
            return []
        ends = np.cumsum([len(texts[number]) for number in numbers])
        return [numbers[row] for row in set(ends.searchsorted(places, "right").tolist())]

    def _states(self, codes: NDArray[np.uint32]) -> NDArray[np.uint8]:
        return self._characters.take(codes, mode="clip")

    def _agreements(self, fast: Any, texts: Sequence[str]) -> list[bool]:
        pairs = zip(self._quickly(fast, texts), self._plainly(texts), strict=True)
        return [quick.tobytes() == plain.tobytes() for quick, plain in pairs]

    def _quickly(self, fast: Any, texts: Sequence[str]) -> list[Ids]:
        try:
            flat, edges = fast.encode_batch_flat(texts)
        except ValueError:  # it refuses a byte that has no token, which the tokenizer skips
            if len(texts) == 1:
                return self._plainly(texts)
            return [self._quickly(fast, [text])[0] for text in texts]
        ids = np.frombuffer(flat, "<u4")
        return [ids[start:end] for start, end in pairwise(np.frombuffer(edges, "<u8").tolist())]

    def _plainly(self, texts: Sequence[str]) -> list[Ids]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]


encoder_of = lru_cache(16)(Encoder)


def _load(tokenizer: Tokenizer) -> Any:
    """None on a platform without `fastokens`, and for the kinds of tokenizer that it refuses."""
    try:
        import fastokens

        # Its other constructors take a hub name. This one has all that it needs, and fetches nothing.
        return fastokens.Tokenizer.from_json_str(_with_digits_as_added_tokens(tokenizer))
    except (ImportError, ValueError):
        return None


def _with_digits_as_added_tokens(tokenizer: Tokenizer) -> str:
    """The definition. Added tokens cut a text as a first step that isolates digits does, and far faster.

    Numerals beyond ASCII are then cut differently, which the comparison of each character finds.
    """
    definition = json.loads(tokenizer.to_str())
    steps = (definition["pre_tokenizer"] or {}).get("pretokenizers", [])
    digits = {digit: tokenizer.token_to_id(digit) for digit in "0123456789"}
    isolates_digits = len(steps) == 2 and steps[0] == {"type": "Digits", "individual_digits": True}
    if isolates_digits and None not in digits.values():
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        definition["added_tokens"] += [{"id": id_, "content": digit} | flags for digit, id_ in digits.items()]
        definition["pre_tokenizer"] = steps[1]
    return json.dumps(definition)


def _awkward_texts(tokenizer: Tokenizer) -> list[str]:
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    rng = random.Random(0)
    return [
        "",
        *SAMPLES.values(),
        *map(_in_contexts, [*map(chr, range(0x80)), *added]),
        *("".join(rng.choices(_SCRAPS, k=16)) for _ in range(300)),
    ]


def _in_contexts(scrap: str) -> str:
    """Beside a letter, a digit, a symbol, spaces and itself, where splitting rules tell its kind."""
    return scrap.join(["", "a", "'s ", "1  ", ".\n\n", "", " the", ""])
