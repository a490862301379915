"""From each text's comparisons to its result."""

import math
from collections import defaultdict
from functools import cache
from typing import NamedTuple

import numpy as np

from dipmark_vllm.detect import detail as details
from dipmark_vllm.detect.certificate import certified_edits
from dipmark_vllm.detect.comparisons import Batch, Comparison
from dipmark_vllm.detect.paper import paper_scores
from dipmark_vllm.detect.passages import passages
from dipmark_vllm.detect.readings import READINGS
from dipmark_vllm.detect.result import Detail, Detection, Method, OtherKey, Verdict
from dipmark_vllm.detect.scoring import COUNT_SHARE, Scores

SHORT_TEXT = 50  # scored tokens below which an undetected text is `too_short`

_LN10 = math.log(10)


class _Finding(NamedTuple):
    """What one comparison found in one text."""

    log_p: float
    comparison: Comparison
    scores: Scores
    row: int


class Verdicts:
    """Runs a batch's comparisons. It keeps each text's best finding, and the best of each key that passes."""

    def __init__(self, batch: Batch, key_count: int, threshold: float, search: bool) -> None:
        self._batch = batch
        self._key_count = key_count
        self._threshold = threshold
        self._lowest_log_p = np.full(batch.size, np.inf)
        self._best: dict[int, _Finding] = {}
        self._passing: dict[int, dict[str, _Finding]] = defaultdict(dict)
        self._certified: dict[tuple[int, str], int] = {}  # by the text's number and the key's id
        self._paper_scores = cache(paper_scores)
        for comparison in batch.comparisons():
            self._enter(comparison, comparison.scoring.scores(comparison.key.watermark, search))

    def results(self, detail: Detail | None) -> list[Detection]:
        errors = self._batch.errors
        return [
            Detection.failure(errors[number]) if number in errors else self._result(number, detail)
            for number in range(self._batch.size)
        ]

    def _enter(self, comparison: Comparison, scores: Scores) -> None:
        numbers = comparison.numbers
        log_p = scores.log_p + comparison.log_costs
        is_best = log_p < self._lowest_log_p[numbers]  # a tie goes to the first
        self._lowest_log_p[numbers[is_best]] = log_p[is_best]
        passes = np.exp(log_p) <= self._threshold
        for row in (is_best | passes).nonzero()[0].tolist():
            number = numbers.item(row)
            finding = _Finding(min(log_p.item(row), 0.0), comparison, scores, row)
            if is_best[row]:
                self._best[number] = finding
            if passes[row]:
                earlier = self._passing[number].get(comparison.key.id)
                if earlier is None or finding.log_p < earlier.log_p:
                    self._passing[number][comparison.key.id] = finding
        if comparison.scoring.tokens.reading == "first" and passes.any():
            self._certify(comparison, scores, np.flatnonzero(passes))

    def _certify(self, comparison: Comparison, scores: Scores, rows: np.ndarray) -> None:
        """One edit can change how a whole text is repaired, and many of its weights.

        So only the count of the first reading is certified, at the smallest share of the threshold that an
        edited text could leave it.
        """
        key = comparison.key
        log_threshold = math.log(self._threshold) + math.log(COUNT_SHARE / (self._key_count * len(READINGS)))
        trials = comparison.scoring.positions.counts[rows] * key.watermark.trials_per_token
        radii = certified_edits(key.watermark, scores.counted.totals[rows], trials, log_threshold)
        for number, radius in zip(comparison.numbers[rows].tolist(), radii.tolist(), strict=True):
            self._certified[number, key.id] = radius

    def _result(self, number: int, detail: Detail | None) -> Detection:
        log_p, comparison, scores, row = self._best[number]
        key, scoring = comparison.key, comparison.scoring
        scored = scoring.positions.counts.item(row)
        weighted_method: Method = "weights" if key.model is None else "model"
        result = Detection(
            self._verdict(number, scored),
            math.exp(log_p),
            log_p / _LN10,
            key.id,
            scored,
            scores.counted.totals.item(row),
            scored * key.watermark.trials_per_token,
            scores.z_scores.item(row),
            self._threshold,
            method="count" if scores.is_by_count[row] else weighted_method,
            model=None if key.model is None else key.model.name,
            key_retired=key.retired,
            key_retired_reason=key.retired_reason,
            repaired=scoring.tokens.reading != "first",
            warnings=scoring.tokens.subjects[row].warnings(),
            excluded=scoring.tokens.subjects[row].excluded(),
        )
        if result.verdict == "watermarked":
            result.key_tenant = key.tenant
            self._add_passing_keys(result, self._passing[number])
        if result.excluded is None:  # an edit can change what an exclusion matches
            result.certified_edits = self._certified.get((number, key.id), 0)
        if key.watermark.scheme == "paper":
            result.paper = self._paper_scores(scores.counted)[row]
            log10_cost = comparison.log_costs.item(row) / _LN10
            result.paper.best_gamma_log10_p = min(0.0, result.paper.best_gamma_log10_p + log10_cost)
        if detail:
            result.curve = details.curve(scoring.tokens, scores.weighted, row)
        if detail == "tokens":
            shown = scores.weighted if result.method == "model" else scores.counted
            result.tokens = details.token_shares(scoring.tokens, shown, row)
        return result

    def _verdict(self, number: int, scored: int) -> Verdict:
        if number in self._passing:
            return "watermarked"
        return "too_short" if scored < SHORT_TEXT else "not_detected"

    @staticmethod
    def _add_passing_keys(result: Detection, findings: dict[str, _Finding]) -> None:
        others = []
        for key_id, (log_p, comparison, scores, row) in findings.items():
            result.passages += passages(comparison.scoring, scores, row, key_id)
            if key_id != result.key_id:
                key = comparison.key
                others.append(OtherKey(key_id, log_p / _LN10, key.retired, key.retired_reason, key.tenant))
        result.passages.sort(key=lambda passage: passage.start)
        result.other_keys = sorted(others, key=lambda other: other.log10_p) or None
