"""The detector: every key and every reading of a text, and one p-value for them all."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from dipmark_vllm.detect.batch import Batch, Text, batched
from dipmark_vllm.detect.certificate import certified_edits
from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.paper import paper_scores
from dipmark_vllm.detect.passages import WHOLE_TEXT_SHARE, cut_at, locate
from dipmark_vllm.detect.result import Detail, Detection, Passage, Verdict
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import DEFAULT_THRESHOLD, KeyConfig
from dipmark_vllm.keys.tokenizers import key_tokenizers
from dipmark_vllm.scheme import Watermark

SHORT_TEXT = 50  # scored tokens below which an undetected text is `too_short`
# Damage weakens a mark but leaves a trace, so a text is repaired only if its p-value is below this.
WORTH_REPAIRING = 0.1

_LONG_REPEAT = 64  # unscored tokens in a row, which nothing shows to be marked, so they end a passage
_CURVE_POINTS = 400
_CURVE_TOKENS = 32  # the fewest that a point of the curve sums
_LN10 = math.log(10)


@dataclass(frozen=True)
class DetectorKey:
    id: str
    watermark: Watermark
    tokenizer: Tokenizer = field(repr=False)
    retired: bool = False


@dataclass(frozen=True)
class _Trial:
    """One key on one reading of some rows of a batch."""

    key: DetectorKey
    repaired: bool
    rows: NDArray[np.intp]
    evidence: Evidence
    log_cost: NDArray[np.float64]  # the Bonferroni factor for keys and readings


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
        path: str | os.PathLike[str] | None = None,
        *,
        threshold: float | None = None,
        passage_search: bool = True,
    ) -> Self:
        """The detector for the key config at `path`, or else the one that DIPMARK_CONFIG names."""
        config = KeyConfig.load(path)
        tokenizers = key_tokenizers(config)
        keys = [
            DetectorKey(id_, key.watermark, tokenizers[id_], key.retired) for id_, key in config.keys.items()
        ]
        keys.sort(key=lambda key: key.id not in config.active)  # a tie goes to the first
        return cls(tuple(keys), config.threshold if threshold is None else threshold, passage_search)

    def detect(self, text: Text, detail: Detail | None = None) -> Detection:
        """Check one text or list of token ids. Bad input raises `DipmarkError`."""
        (result,) = self._detect_batch([text], detail)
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

    def batch(self, texts: Sequence[Text | DipmarkError]) -> Batch:
        """Texts prepared for `p_values`, of this detector or another with the same tokenizers."""
        return Batch(texts, self._vocabulary)

    def p_values(self, batch: Batch) -> NDArray[np.float64]:
        """The p-values that `detect` gives, without the rest. A bad record has NaN."""
        log_p, _ = _best(self._trials(batch), len(batch.given))
        return np.where(np.isfinite(log_p), np.exp(log_p.clip(max=0)), np.nan)

    @cached_property
    def _vocabulary(self) -> int:
        return max(key.tokenizer.get_vocab_size() for key in self.keys)

    def _stream(self, texts: Iterable[Text | DipmarkError], detail: Detail | None) -> Iterator[Detection]:
        # Two batches at a time: one is tokenised, outside the GIL, while the other is scored.
        running: deque[Future[list[Detection]]] = deque()
        with ThreadPoolExecutor(2) as pool:
            for group in batched(texts):
                running.append(pool.submit(self._detect_batch, group, detail))
                while len(running) > 2 or (running and running[0].done()):
                    yield from running.popleft().result()
            while running:
                yield from running.popleft().result()

    def _trials(self, batch: Batch) -> list[_Trial]:
        trials = []
        for key in self.keys:
            plain = self._trial(batch, key, range(len(batch.given)), repaired=False)
            trials.append(plain)
            suspects = plain.rows[plain.evidence.log_p <= math.log(WORTH_REPAIRING)].tolist()
            if batch.ids(key.tokenizer, suspects, repaired=True):
                trials.append(self._trial(batch, key, suspects, repaired=True))
                plain.log_cost[plain.rows.searchsorted(trials[-1].rows)] = trials[-1].log_cost
        return trials

    def _trial(self, batch: Batch, key: DetectorKey, rows: Iterable[int], repaired: bool) -> _Trial:
        ids = batch.ids(key.tokenizer, rows, repaired)
        evidence = Evidence(key.watermark, list(ids.values()), self.passage_search)
        log_cost = np.full(len(ids), math.log(len(self.keys) * (1 + repaired)))
        return _Trial(key, repaired, np.fromiter(ids, np.intp), evidence, log_cost)

    def _detect_batch(self, texts: Sequence[Text | DipmarkError], detail: Detail | None) -> list[Detection]:
        batch = self.batch(texts)
        trials = self._trials(batch)
        _, winners = _best(trials, len(texts))
        results = {row: Detection.failure(error) for row, error in batch.errors.items()}
        for number, trial in enumerate(trials):
            if len(won := np.flatnonzero(winners[trial.rows] == number)):
                results.update(self._results(batch, trial, won, detail))
        return [results[row] for row in range(len(texts))]

    def _results(
        self, batch: Batch, trial: _Trial, texts: NDArray[np.intp], detail: Detail | None
    ) -> Iterator[tuple[int, Detection]]:
        key, evidence = trial.key, trial.evidence
        log_p = (evidence.log_p + trial.log_cost).clip(max=0)
        p = np.exp(log_p)
        # An edit may start a passage search or a second reading, so the certificate pays for both.
        log_threshold = math.log(self.threshold) + math.log(WHOLE_TEXT_SHARE / (2 * len(self.keys)))
        log_threshold = min(log_threshold, math.log(WORTH_REPAIRING * WHOLE_TEXT_SHARE))
        green_if_detected = np.where(p <= self.threshold, evidence.green, 0)
        edits = certified_edits(key.watermark, green_if_detected, evidence.trials, log_threshold)
        papers = paper_scores(evidence) if key.watermark.scheme == "paper" else None

        columns = (
            trial.rows,
            p,
            log_p / _LN10,
            evidence.scored,
            evidence.green,
            evidence.trials,
            evidence.z_score,
            edits,
        )
        for text, row, p_value, log10_p, scored, green, trials, z_score, radius in zip(
            texts.tolist(), *(column[texts].tolist() for column in columns), strict=True
        ):
            undetected: Verdict = "too_short" if scored < SHORT_TEXT else "not_detected"
            verdict = "watermarked" if p_value <= self.threshold else undetected
            result = Detection(
                verdict, p_value, log10_p, key.id, scored, green, trials, z_score, self.threshold
            )
            result.key_retired, result.repaired, result.certified_edits = key.retired, trial.repaired, radius
            if verdict == "watermarked":
                result.passages = _passages(batch, trial, text, self.threshold / len(self.keys))
            if papers:
                result.paper = paper = papers[text]
                paper.best_gamma_log10_p = min(
                    0.0, paper.best_gamma_log10_p + float(trial.log_cost[text]) / _LN10
                )
            if detail:
                _add_detail(result, batch, trial, text, detail)
            yield row, result


def _best(trials: list[_Trial], rows: int) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
    """Each row's lowest corrected ln p, and the trial that gave it."""
    log_p = np.full((len(trials), rows), np.inf)
    for number, trial in enumerate(trials):
        log_p[number, trial.rows] = trial.evidence.log_p + trial.log_cost
    return log_p.min(axis=0), log_p.argmin(axis=0)


def _offsets(batch: Batch, trial: _Trial, text: int, tokens: NDArray[np.intp]) -> list[int]:
    return batch.offsets(trial.key.tokenizer, int(trial.rows[text]), trial.repaired, tokens).tolist()


def _passages(batch: Batch, trial: _Trial, text: int, threshold: float) -> list[Passage]:
    walk, length = trial.evidence.walk(text), len(batch.given[trial.rows[text]])
    spans = locate(walk, trial.evidence.best_span(text), threshold)
    if spans == [(0, len(walk) - 1)] and trial.evidence.unscored[text] <= _LONG_REPEAT:
        return [Passage(0, length)]
    positions = trial.evidence.positions(text)
    repeats = np.flatnonzero(np.diff(positions) > _LONG_REPEAT) + 1
    spans = [piece for span in spans for piece in cut_at(walk, span, repeats)]
    first, after = np.array(spans).T
    # A passage begins with the texture key of its first marked token.
    edges = np.column_stack([positions[first] - trial.key.watermark.window, positions[after - 1] + 1])
    offsets = _offsets(batch, trial, text, np.maximum.accumulate(edges.ravel()))
    passages: list[Passage] = []
    for start, end in zip(offsets[::2], offsets[1::2], strict=True):
        if passages and start <= passages[-1].end:
            passages[-1].end = end
        else:
            passages.append(Passage(start, end))
    return passages


def _add_detail(result: Detection, batch: Batch, trial: _Trial, text: int, detail: Detail) -> None:
    walk, positions = trial.evidence.walk(text), trial.evidence.positions(text)
    step = max(_CURVE_TOKENS // 4, len(positions) // _CURVE_POINTS)
    width = 4 * step
    starts = np.arange(0, len(walk) - width, step)
    z_scores = ((walk[starts + width] - walk[starts]) / math.sqrt(width)).round(1).tolist()
    result.curve = list(
        zip(_offsets(batch, trial, text, positions[starts + width // 2]), z_scores, strict=True)
    )
    if detail == "tokens":
        edges = _offsets(batch, trial, text, np.column_stack([positions, positions + 1]).ravel())
        result.tokens = list(
            zip(edges[::2], edges[1::2], trial.evidence.green_shares(text).tolist(), strict=True)
        )
