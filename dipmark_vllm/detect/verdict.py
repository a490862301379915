"""From each text's best comparison to its result."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dipmark_vllm.detect import detail as details
from dipmark_vllm.detect.certificate import certified_edits
from dipmark_vllm.detect.comparisons import Batch, Comparison
from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.detect.paper import paper_scores
from dipmark_vllm.detect.readings import READINGS, ReadingName
from dipmark_vllm.detect.result import Detail, Detection, Verdict
from dipmark_vllm.detect.windows import WHOLE_TEXT_SHARE

SHORT_TEXT = 50  # scored tokens below which an undetected text is `too_short`

_LN10 = math.log(10)


class _Counts(NamedTuple):
    """For each text of the batch."""

    scored: NDArray[np.int64]
    green: NDArray[np.int64]


class Verdicts:
    """Runs a batch's comparisons, and keeps only the evidence that is some text's best so far."""

    def __init__(self, batch: Batch, key_count: int, threshold: float, search: bool) -> None:
        self._batch = batch
        self._key_count = key_count
        self._threshold = threshold
        self._log_p = np.full(batch.size, np.inf)
        self._leaders = np.full(batch.size, -1)
        self._leading: dict[int, tuple[Comparison, Evidence]] = {}
        self._counts: dict[tuple[str, ReadingName], _Counts] = {}  # by key id and reading
        for serial, comparison in enumerate(batch.comparisons()):
            self._enter(serial, comparison, search)

    def results(self, detail: Detail | None) -> list[Detection]:
        results: dict[int, Detection] = {}
        for serial, (comparison, evidence) in self._leading.items():
            rows = np.flatnonzero(self._leaders[comparison.numbers] == serial)
            results.update(self._results(comparison, evidence, rows, detail))
        results.update({number: Detection.failure(error) for number, error in self._batch.errors.items()})
        return [results[number] for number in range(self._batch.size)]

    def _enter(self, serial: int, comparison: Comparison, search: bool) -> None:
        numbers = comparison.numbers
        evidence, log_p = comparison.evidence(comparison.key.watermark, search)
        if comparison.statistic.method == "count":
            counts = _Counts(*np.zeros((2, self._batch.size), np.int64))
            counts.scored[numbers] = comparison.statistic.positions.counts
            counts.green[numbers] = evidence.totals
            self._counts[comparison.key.id, comparison.tokens.reading] = counts

        is_better = log_p < self._log_p[numbers]  # a tie goes to the first
        self._log_p[numbers[is_better]] = log_p[is_better]
        self._leaders[numbers[is_better]] = serial
        self._leading[serial] = comparison, evidence
        for beaten in self._leading.keys() - set(self._leaders.tolist()):
            del self._leading[beaten]

    def _results(
        self, comparison: Comparison, evidence: Evidence, rows: NDArray[np.intp], detail: Detail | None
    ) -> Iterator[tuple[int, Detection]]:
        key, tokens = comparison.key, comparison.tokens
        numbers = comparison.numbers[rows]
        log_p = self._log_p[numbers].clip(max=0)
        counts = self._counts[key.id, tokens.reading]
        radii = self._certified_edits(comparison, numbers)
        columns = (
            rows,
            numbers,
            log_p,
            counts.scored[numbers],
            counts.green[numbers],
            evidence.z_scores[rows],
            radii,
        )
        papers = paper_scores(evidence) if key.watermark.scheme == "paper" else None
        model_name = None if key.model is None else key.model.name
        trials_per_token = key.watermark.trials_per_token

        for row, number, own_log_p, scored, green, z_score, radius in zip(
            *(column.tolist() for column in columns), strict=True
        ):
            p_value = math.exp(own_log_p)
            result = Detection(
                self._verdict(p_value, scored),
                p_value,
                own_log_p / _LN10,
                key.id,
                scored,
                green,
                scored * trials_per_token,
                z_score,
                self._threshold,
                method=comparison.statistic.method,
                model=model_name,
                key_retired=key.retired,
                repaired=tokens.reading != "first",
                warnings=tokens.subjects[row].warnings(),
                excluded=tokens.subjects[row].excluded(),
            )
            if result.verdict == "watermarked":
                result.certified_edits = 0 if result.excluded else radius  # an edit can change what matches
                result.passages = details.passages(tokens, evidence, row, self._threshold / self._key_count)
            if papers:
                log10_cost = float(comparison.log_costs[row]) / _LN10
                result.paper = papers[row]
                result.paper.best_gamma_log10_p = min(0.0, result.paper.best_gamma_log10_p + log10_cost)
            if detail:
                result.curve = details.curve(tokens, evidence, row)
            if detail == "tokens":
                result.tokens = details.token_shares(tokens, evidence, row)
            yield number, result

    def _verdict(self, p_value: float, scored: int) -> Verdict:
        if p_value <= self._threshold:
            return "watermarked"
        return "too_short" if scored < SHORT_TEXT else "not_detected"

    def _certified_edits(self, comparison: Comparison, numbers: NDArray[np.intp]) -> NDArray[np.int64]:
        """One edit can change how a whole text is repaired, and every later weight of a model.

        So only the count of the first reading is certified, at the smallest share of the threshold that an
        edited text could leave it.
        """
        key = comparison.key
        share = key.count_share * WHOLE_TEXT_SHARE / (self._key_count * len(READINGS))
        first = self._counts[key.id, "first"]
        is_detected = np.exp(self._log_p[numbers]) <= self._threshold
        trials = first.scored[numbers] * key.watermark.trials_per_token
        log_threshold = math.log(self._threshold) + math.log(share)
        return certified_edits(key.watermark, first.green[numbers] * is_detected, trials, log_threshold)
