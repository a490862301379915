"""Everything that a batch of texts is compared with: each key, under each reading.

All of it is settled before any secret is used, so the false-alarm rate is simply shared out among them.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.detect.model_weights import predictions_for
from dipmark_vllm.detect.positions import Positions
from dipmark_vllm.detect.readings import READINGS, Subject, read
from dipmark_vllm.detect.scoring import Scoring
from dipmark_vllm.detect.statistic import Floats
from dipmark_vllm.detect.texts import Text
from dipmark_vllm.detect.tokens import Tokens
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models import LanguageModel, Predictions
from dipmark_vllm.scheme import Watermark


@dataclass(frozen=True)
class DetectorKey:
    id: str
    watermark: Watermark
    tokenizer: Tokenizer = field(repr=False)
    retired: bool = False
    model: LanguageModel | None = field(default=None, repr=False)
    tenant: str | None = None
    retired_reason: str | None = None


@dataclass(frozen=True)
class Comparison:
    key: DetectorKey
    scoring: Scoring
    numbers: NDArray[np.intp]  # which of the batch's texts have this reading
    log_costs: Floats  # for each of them, ln of the factor by which its p-value is corrected


class Batch:
    """A text that cannot be checked gets an entry in `errors`. A model may add one while it reads."""

    def __init__(
        self, texts: Sequence[Text | DipmarkError], keys: Sequence[DetectorKey], vocabulary: int
    ) -> None:
        self.size = len(texts)
        self.subjects: dict[int, Subject] = {}
        self.errors: dict[int, DipmarkError] = {}
        self._keys = keys
        for number, text in enumerate(texts):
            if isinstance(text, DipmarkError):
                self.errors[number] = text
                continue
            try:
                self.subjects[number] = read(text, vocabulary)
            except DipmarkError as error:
                self.errors[number] = error

    def comparisons(self) -> Iterator[Comparison]:
        """Made one by one, so that memory does not grow with the number of keys."""
        by_tokenizer = defaultdict(list)
        for key in self._keys:
            by_tokenizer[id(key.tokenizer)].append(key)
        for reading in READINGS:
            numbers = [number for number, subject in self.subjects.items() if reading in subject.readings]
            if not numbers:
                continue
            subjects = [self.subjects[number] for number in numbers]
            for keys in by_tokenizer.values():
                yield from self._of_tokens(
                    Tokens(keys[0].tokenizer, subjects, reading), np.array(numbers), keys
                )

    def p_values(self, search: bool, key_sets: Sequence[Mapping[str, Watermark]] = ({},)) -> Floats:
        """[key sets, texts that could be checked]: the p-values alone, with each set's secrets by key id.

        Tokenizers and models do their work once, however many sets there are.
        """
        log_p = np.zeros((len(key_sets), self.size))
        for comparison in self.comparisons():
            key, numbers = comparison.key, comparison.numbers
            for lowest, watermarks in zip(log_p, key_sets, strict=True):
                scores = comparison.scoring.scores(watermarks.get(key.id, key.watermark), search)
                lowest[numbers] = np.minimum(lowest[numbers], scores.log_p + comparison.log_costs)
        return np.exp(np.delete(log_p, list(self.errors), axis=1))

    def _of_tokens(
        self, tokens: Tokens, numbers: NDArray[np.intp], keys: list[DetectorKey]
    ) -> Iterator[Comparison]:
        log_costs = np.log([len(self._keys) * len(subject.readings) for subject in tokens.subjects])
        predictions: dict[LanguageModel | None, Predictions] = {}
        for model in {key.model for key in keys if key.model is not None}:
            predictions[model], failures = predictions_for(model, tokens)
            self.errors.update({int(numbers[row]): error for row, error in failures.items()})

        for window in dict.fromkeys(key.watermark.window for key in keys):
            positions = Positions(tokens.ids, window, tokens.subject_starts, tokens.part_starts)
            with_window = [key for key in keys if key.watermark.window == window]
            models = {key.model for key in with_window}
            scorings = {model: Scoring(tokens, positions, predictions.get(model)) for model in models}
            for key in with_window:
                yield Comparison(key, scorings[key.model], numbers, log_costs)
