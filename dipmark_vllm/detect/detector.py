"""The detector: every key, reading and statistic for a text, and one p-value for them all."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from operator import length_hint
from typing import Self

from dipmark_vllm.detect.comparisons import Batch, DetectorKey
from dipmark_vllm.detect.loading import ModelChoice, detector_keys
from dipmark_vllm.detect.result import Detail, Detection
from dipmark_vllm.detect.texts import BATCH_LENGTH, Text, batched
from dipmark_vllm.detect.verdict import Verdicts
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import DEFAULT_THRESHOLD, KeyConfig

_BATCHES_AT_ONCE = 3  # while some are tokenised, outside the GIL, another is scored
_MODEL_BATCH_LENGTH = 1 << 15  # a model is slow, and results should still stream


@dataclass(frozen=True)
class Detector:
    """Checks texts, or lists of token ids, against every key of a config.

    It is safe to share between threads. It pickles, and its pickle holds the secrets.
    """

    keys: tuple[DetectorKey, ...]
    threshold: float = DEFAULT_THRESHOLD
    passage_search: bool = True

    def __post_init__(self) -> None:
        if not 0 < self.threshold < 1:
            raise DipmarkError(f"The threshold must be above 0 and below 1, not {self.threshold}.")

    @classmethod
    def from_config(
        cls,
        path: str | os.PathLike[str] | KeyConfig | None = None,
        *,
        threshold: float | None = None,
        passage_search: bool = True,
        model: ModelChoice = None,
        key_ids: Collection[str] = (),
    ) -> Self:
        """The detector for the key config at `path`, or else the one that DIPMARK_CONFIG names.

        `model` is a hub name, a folder or a vLLM server's URL. None takes the keys' `detector_model`, and
        False takes no model. `key_ids` narrows the search to those keys.
        """
        config = path if isinstance(path, KeyConfig) else KeyConfig.load(path)
        keys = detector_keys(config, model, key_ids)
        return cls(keys, config.threshold if threshold is None else threshold, passage_search)

    def detect(self, text: Text, detail: Detail | None = None) -> Detection:
        """Check one text or list of token ids. Bad input raises `DipmarkError`."""
        (result,) = self.detect_batch([text], detail)
        if result.error is not None:
            raise DipmarkError(result.error)
        return result

    def detect_many(
        self, texts: Iterable[Text | DipmarkError], detail: Detail | None = None
    ) -> Iterator[Detection]:
        """Results in order, as they are ready. A bad record gets the verdict "error", and the rest go on."""
        if isinstance(texts, str):
            raise DipmarkError("detect_many takes many texts; for one, call detect.")
        return self._stream(texts, detail)

    def detect_batch(
        self, texts: Sequence[Text | DipmarkError], detail: Detail | None = None
    ) -> list[Detection]:
        """`detect_many` for a few texts, on the caller's own thread."""
        verdicts = Verdicts(self.batch(texts), len(self.keys), self.threshold, self.passage_search)
        results = verdicts.results(detail)
        if self._count_only_keys:
            for result in results:
                result.count_only_keys = list(self._count_only_keys)
        return results

    def batch(self, texts: Sequence[Text | DipmarkError]) -> Batch:
        return Batch(texts, self.keys, self._vocabulary)

    @property
    def has_model(self) -> bool:
        return any(key.model is not None for key in self.keys)

    @property
    def batch_length(self) -> int:
        return _MODEL_BATCH_LENGTH if self.has_model else BATCH_LENGTH

    @cached_property
    def _count_only_keys(self) -> list[str]:
        return [key.id for key in self.keys if key.model is None] if self.has_model else []

    @cached_property
    def _vocabulary(self) -> int:
        tokenizers = {id(key.tokenizer): key.tokenizer for key in self.keys}
        return max(tokenizer.get_vocab_size() for tokenizer in tokenizers.values())

    def _stream(self, texts: Iterable[Text | DipmarkError], detail: Detail | None) -> Iterator[Detection]:
        running: deque[Future[list[Detection]]] = deque()
        pool = ThreadPoolExecutor(_BATCHES_AT_ONCE)
        try:
            for group in batched(texts, limit=self.batch_length):
                running.append(pool.submit(self.detect_batch, group, detail))
                # A very long text runs alone, so that memory stays that of one.
                is_huge = length_hint(group[-1]) > 4 * BATCH_LENGTH
                while running and (is_huge or len(running) > _BATCHES_AT_ONCE or running[0].done()):
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
