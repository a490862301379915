"""From timed replies to figures, and to whether each arm was what it claimed to be."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal

import numpy as np

from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.comparisons import Batch
from dipmark_vllm.keys.config import Policy
from dipmark_vllm.measure.bench.process import Reply
from dipmark_vllm.measure.bench.ratios import Ratio

Arm = Literal["baseline", "off", "on", "mix"]
ARMS: tuple[Arm, ...] = ("baseline", "off", "on", "mix")

_POOLED_TOKENS = 200_000
_TOO_WIDE = (
    "Where an interval is too wide, its ratio means nothing: the rounds were too few, or they differed too "
    "much. Raise --rounds, and keep other work off the machines."
)
_ANY_TOKEN_ID = 2**32  # a model's vocabulary can be larger than its tokenizer's


@dataclass(frozen=True)
class Run:
    concurrency: int
    arm: Arm
    round: int
    seconds: float
    marks: list[bool]  # whether each request asked for the mark
    replies: list[Reply]

    @property
    def tokens_per_second(self) -> float:
        return sum(len(reply.token_ids) for reply in self.replies) / self.seconds


@dataclass(frozen=True)
class Spread:
    """Over rounds."""

    median: float
    low: float
    high: float
    rounds: list[float]

    @classmethod
    def of(cls, rounds: list[float]) -> "Spread":
        return cls(float(np.median(rounds)), min(rounds), max(rounds), rounds)


@dataclass(frozen=True)
class Percentiles:
    """Over requests, in milliseconds."""

    p50: float
    p99: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Percentiles":
        return cls(*(1000 * np.percentile(seconds or [0], [50, 99])).tolist())


@dataclass(frozen=True)
class Detected:
    replies: int
    alone: int  # replies that detect by themselves
    pooled_p_value: float  # of the replies as one text, since short ones say little each


@dataclass(frozen=True)
class ArmFigures:
    concurrency: int
    arm: Arm
    tokens_per_second: Spread
    ratio_to_off: Ratio | None
    ratio_to_baseline: Ratio | None
    first_token_ms: Percentiles
    per_token_ms: Percentiles
    requests: int
    errors: int
    marked: Detected | None
    unmarked: Detected | None

    @property
    def ratios(self) -> dict[Arm, Ratio]:
        """By the arm that this one is compared with."""
        both: dict[Arm, Ratio | None] = {"baseline": self.ratio_to_baseline, "off": self.ratio_to_off}
        return {arm: ratio for arm, ratio in both.items() if ratio}


@dataclass
class Report:
    url: str
    model: str
    policy: Policy
    plan: dict[str, Any]
    baseline_url: str | None = None
    rows: list[ArmFigures] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def summarise(report: Report, runs: list[Run], arms: int, detector: Detector) -> None:
    """Fill in `report` from the rounds in which all `arms` ran."""
    finished = Counter((run.concurrency, run.round) for run in runs)
    cells: dict[tuple[int, Arm], list[Run]] = {}
    for run in sorted(runs, key=lambda run: (run.concurrency, ARMS.index(run.arm))):
        if finished[run.concurrency, run.round] == arms:
            cells.setdefault((run.concurrency, run.arm), []).append(run)
    if not cells and not report.failures:
        report.failures.append("No round finished. Raise --time-limit, or lower --output-tokens.")
    for (concurrency, arm), cell in cells.items():
        earlier = {other: cells.get((concurrency, other), []) for other in ARMS[: ARMS.index(arm)]}
        row = _figures(cell, earlier, detector)
        report.rows.append(row)
        problems = _problems(row, cell, detector.threshold)
        report.failures += (f"Concurrency {concurrency}, arm {arm}: {problem}" for problem in problems)
    if any(ratio.too_wide for row in report.rows for ratio in row.ratios.values()):
        report.notes.append(_TOO_WIDE)


def _ratio(runs: list[Run], others: list[Run]) -> Ratio | None:
    rounds = [
        run.tokens_per_second / other.tokens_per_second
        for run, other in zip(runs, others, strict=False)
        if run.tokens_per_second and other.tokens_per_second
    ]
    return Ratio.of(rounds) if rounds else None


def _figures(runs: list[Run], others: dict[Arm, list[Run]], detector: Detector) -> ArmFigures:
    sent = [pair for run in runs for pair in zip(run.marks, run.replies, strict=True)]
    served = [(marked, reply) for marked, reply in sent if not reply.error]
    per_token = [
        (reply.seconds - reply.first_token_seconds) / (len(reply.token_ids) - 1)
        for _, reply in served
        if len(reply.token_ids) > 1
    ]
    return ArmFigures(
        runs[0].concurrency,
        runs[0].arm,
        Spread.of([run.tokens_per_second for run in runs]),
        _ratio(runs, others.get("off", [])),
        _ratio(runs, others.get("baseline", [])),
        Percentiles.of([reply.first_token_seconds for _, reply in served]),
        Percentiles.of(per_token),
        requests=len(sent),
        errors=len(sent) - len(served),
        marked=_detected([reply.token_ids for marked, reply in served if marked], detector),
        unmarked=_detected([reply.token_ids for marked, reply in served if not marked], detector),
    )


def _detected(replies: list[list[int]], detector: Detector) -> Detected | None:
    if not replies:
        return None
    pooled = list(chain.from_iterable(replies))[:_POOLED_TOKENS]
    batch = Batch([*replies, pooled], detector.keys, _ANY_TOKEN_ID)
    *alone, together = batch.p_values(detector.passage_search)[0].tolist()
    return Detected(len(replies), sum(p <= detector.threshold for p in alone), together)


def _problems(row: ArmFigures, runs: list[Run], threshold: float) -> list[str]:
    problems = []
    if row.errors:
        first = next(reply.error for run in runs for reply in run.replies if reply.error)
        problems.append(f"{row.errors} of {row.requests} requests failed, the first with {first!r}.")
    if row.marked and not row.marked.pooled_p_value <= threshold:
        problems.append(f"the marked replies show no mark (p = {row.marked.pooled_p_value:.2g}).")
    # A sweep makes this test many times, and each is a chance of a false alarm.
    if row.unmarked and row.unmarked.pooled_p_value <= threshold / 100:
        whose = "the baseline's replies" if row.arm == "baseline" else "the replies that opted out"
        problems.append(f"{whose} show the mark (p = {row.unmarked.pooled_p_value:.2g}).")
    return problems
