"""One reply reduced to counts. No text is kept, so a saved run can be shared."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from scipy.special import entr
from tokenizers import Tokenizer

from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.evidence import count_evidence
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.measure.edits import WORD
from dipmark_vllm.models.prefixes import PrefixReader
from dipmark_vllm.scheme import Sampling

# The lengths, in tokens and in words, at which a reply is cut and given to the detector.
LENGTHS = tuple(base << power for power in range(14) for base in (4, 5, 6, 7))

_TAIL_TOKENS = 2000


class Verdicts(BaseModel):
    detected: bool
    detected_by_tokens: list[bool]  # at each of LENGTHS that the reply reaches
    detected_by_words: list[bool]
    detected_after: dict[str, bool] = {}  # by the name of an edit


class Observation(Verdicts):
    model_config = ConfigDict(allow_inf_nan=False)

    prompt: int  # replies to one prompt are resampled together
    tokens: NonNegativeInt
    words: NonNegativeInt
    entropy: float  # nats
    keyed: NonNegativeInt  # tokens that have a whole texture key
    repeated: NonNegativeInt  # those whose texture key had occurred before
    signal: float  # green outcomes beyond chance, in the generated ids
    text_signal: float  # the same, once the text is tokenised again
    with_model: Verdicts | None = None  # the others are without a model


def word_ends(text: str) -> list[int]:
    """Where each word ends. Punctuation that stands alone is not a word."""
    return [piece.end() for piece in WORD.finditer(text) if any(map(str.isalnum, piece[0]))]


def visible_span(tokenizer: Tokenizer, ids: list[int], text: str) -> slice | None:
    """The last run of `ids` that spells `text`: the answer, without the reasoning before it."""

    def spells(start: int, stop: int) -> bool:
        return text.strip() in tokenizer.decode(ids[start:stop])

    count = len(ids)
    if not spells(0, count):
        return None
    start = bisect_left(range(count), True, key=lambda start: not spells(start, count)) - 1
    return slice(start, bisect_left(range(count), True, start, key=lambda stop: spells(start, stop)))


@dataclass(frozen=True)
class Observer:
    """`detector` is the one without a model, and `helped` the same with a model."""

    detector: Detector
    key: DetectorKey
    helped: Detector | None = None

    def observe(
        self, prompt: int, text: str, ids: Sequence[int], entropy: float, edited: Mapping[str, str] = {}
    ) -> Observation:
        """`ids` are the generated tokens that spell `text`, and `entropy` is their total."""
        encoding = self.key.tokenizer.encode(text, add_special_tokens=False)
        words = word_ends(text)
        cuts = _cuts(text, [end for _, end in encoding.offsets]), _cuts(text, words)
        helped = None if self.helped is None else _reading_prefixes_once(self.helped)
        mark = self.key.watermark
        evidence = count_evidence(mark, [np.array(ids), np.array(encoding.ids)])
        scored = evidence.statistic.positions.counts
        signal, text_signal = evidence.totals - scored * mark.trials_per_token * mark.green_chance
        keyed = max(len(ids) - mark.window, 0)
        return Observation(
            prompt=prompt,
            tokens=len(ids),
            words=len(words),
            entropy=round(entropy, 3),
            keyed=keyed,
            repeated=keyed - int(scored[0]),
            signal=signal,
            text_signal=text_signal,
            with_model=None if helped is None else _verdicts(helped, text, *cuts, edited),
            **dict(_verdicts(self.detector, text, *cuts, edited)),
        )


def _verdicts(
    detector: Detector, text: str, by_tokens: list[str], by_words: list[str], edited: Mapping[str, str]
) -> Verdicts:
    results = detector.detect_batch([text, *by_tokens, *by_words, *edited.values()])
    if errors := [result.error for result in results if result.error]:
        raise DipmarkError(f"The detector failed: {errors[0]}")
    found = (result.verdict == "watermarked" for result in results)
    return Verdicts(
        detected=next(found),
        detected_by_tokens=[next(found) for _ in by_tokens],
        detected_by_words=[next(found) for _ in by_words],
        detected_after={name: next(found) for name in edited},
    )


def _reading_prefixes_once(detector: Detector) -> Detector:
    readers = {key.model: PrefixReader(key.model) for key in detector.keys if key.model is not None}
    return replace(
        detector, keys=tuple(replace(key, model=key.model and readers[key.model]) for key in detector.keys)
    )


def _cuts(text: str, ends: list[int]) -> list[str]:
    return [text[: ends[length - 1]] for length in takewhile(lambda length: length <= len(ends), LENGTHS)]


def step_entropy(top_logprobs: Sequence[float], sampling: Sampling) -> float:
    """Nats. The unlisted mass is taken to fall off as a power of the rank, from the last listed token."""
    top = np.sort(top_logprobs)[::-1]
    unlisted, last = 1 - np.exp(top).sum(), np.exp(top[-1])
    if unlisted > 1e-6 and last > 0:
        ranks = np.arange(len(top) + 1, len(top) + _TAIL_TOKENS)
        # The power at which an endless tail would hold the unlisted mass.
        tail = -(1 + len(top) * last / unlisted) * np.log(ranks / ranks[0])
        top = np.concatenate([top, tail + np.log(unlisted / np.exp(tail).sum())])
    return float(entr(sampling.distribution(top)[1]).sum())
