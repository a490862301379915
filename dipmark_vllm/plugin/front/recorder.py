"""Measuring the replies that leave the API process, for the metrics and the audit log.

It does not take the workers' word for the mark, so a fault anywhere in the engine shows as missing evidence.
The measuring runs on a thread of its own, in short steps, so that streams never wait for it.
"""

import math
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dipmark_vllm.audit.log import AuditLog, AuditRecord, Traffic, timestamp
from dipmark_vllm.detect.evidence import count_evidence
from dipmark_vllm.detect.texts import batched
from dipmark_vllm.display import printable
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome
from dipmark_vllm.plugin.front import metrics
from dipmark_vllm.plugin.log import logger

_GATHER_SECONDS = 0.25  # replies that end within it are scored together
_STEP_TOKENS = 1 << 14
_STEP_REPLIES = 32
_LONGEST_ID = 128  # a client can choose part of a request's id

Fingerprinting = Callable[[list[Sequence[int]]], list[str]]  # from replies to their fields in the log


@dataclass(frozen=True)
class Entry:
    request_id: str | None
    tenant: str | None
    model: str
    decision: Decision
    keyring: Keyring
    traffic: Traffic = "client"


class _Reply(NamedTuple):
    entry: Entry
    ended: float
    choice: int
    token_ids: Sequence[int]


class Recorder:
    def __init__(
        self, audit_log: AuditLog | None, keyring: Keyring, fingerprinting: Fingerprinting | None = None
    ) -> None:
        self._audit_log = audit_log
        self._fingerprinting = fingerprinting
        self._is_losing_records = False
        self._queue: queue.SimpleQueue[_Reply | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="dipmark-recorder", daemon=True)
        self._thread.start()
        # A series that starts at zero has a rate.
        for outcome in (Outcome.OPTED_OUT, Outcome.UNMARKABLE, Outcome.SCORING, Outcome.REFUSED):
            metrics.REQUESTS.labels(outcome.value, "", "", "client")
        for tenant, key_id in keyring.active.items():
            metrics.REQUESTS.labels(Outcome.MARKED.value, key_id, tenant or "", "client")
        self._marked_tokens = metrics.TOKENS.labels("marked")
        self._skipped_tokens = metrics.TOKENS.labels("skipped")

    def count(self, entry: Entry) -> None:
        decision = entry.decision
        labels = decision.outcome.value, decision.key_id or "", entry.tenant or "", entry.traffic
        metrics.REQUESTS.labels(*labels).inc()
        if decision.outcome == Outcome.REFUSED:
            metrics.REFUSALS.labels(decision.reason, entry.tenant or "").inc()

    def finish(self, entry: Entry, replies: Mapping[int, Sequence[int]] | None = None) -> None:
        if self._audit_log is not None or entry.decision.outcome == Outcome.MARKED:
            for choice, token_ids in (replies or {0: ()}).items():
                self._queue.put(_Reply(entry, time.time(), choice, token_ids))

    def close(self) -> None:
        """Returns once all that was finished is recorded."""
        self._queue.put(None)
        self._thread.join()

    def _run(self) -> None:
        is_open = True
        while is_open:
            waiting = [self._queue.get()]
            time.sleep(_GATHER_SECONDS)
            waiting += [self._queue.get() for _ in range(self._queue.qsize())]
            replies = [reply for reply in waiting if reply is not None]
            is_open = len(replies) == len(waiting)
            for group in batched(replies, lambda reply: reply.token_ids, _STEP_TOKENS):
                for first in range(0, len(group), _STEP_REPLIES):
                    self._record(group[first : first + _STEP_REPLIES])
                    time.sleep(0)  # hands the GIL to the event loop, if it is waiting

    def _record(self, replies: list[_Reply]) -> None:
        try:
            log10_ps = self._measure(replies)
            if self._audit_log is not None:
                records = map(_audit_record, replies, log10_ps, self._fingerprints(replies))
                self._write(self._audit_log, list(records))
        except Exception:  # the thread must live, or every later record would be lost in silence
            logger.exception("DiPmark could not record some replies.")
            metrics.AUDIT_LOST.inc(len(replies) if self._audit_log else 0)

    def _fingerprints(self, replies: list[_Reply]) -> Sequence[str | None]:
        if self._fingerprinting is None:
            return [None] * len(replies)
        try:
            return self._fingerprinting([reply.token_ids for reply in replies])
        except Exception:  # some tokenizers reject ids that a model can draw
            if len(replies) > 1:
                return [field for reply in replies for field in self._fingerprints([reply])]
            logger.exception("DiPmark could not fingerprint a reply, and logs it without fingerprints.")
            return [None]

    def _write(self, audit_log: AuditLog, records: list[AuditRecord]) -> None:
        lost, cause = audit_log.append(records)
        metrics.AUDIT_LOST.inc(lost)
        if lost and not self._is_losing_records:
            logger.error("DiPmark is losing audit records, and goes on serving: %s", cause)
        self._is_losing_records = bool(lost)

    def _measure(self, replies: list[_Reply]) -> list[float | None]:
        """Each reply's log10 p under the key that it was drawn with."""
        by_key = defaultdict(list)
        for number, reply in enumerate(replies):
            decision = reply.entry.decision
            if decision.key_id is not None:
                by_key[decision.draw_fingerprint, decision.outcome].append(number)

        log10_ps: list[float | None] = [None] * len(replies)
        for (_, outcome), numbers in by_key.items():
            entry = replies[numbers[0]].entry
            watermark = entry.keyring.keys[entry.decision.key_id or ""].watermark
            texts = [np.array(replies[number].token_ids, np.uint32) for number in numbers]
            evidence = count_evidence(watermark, texts)
            found = (evidence.log_p / math.log(10)).tolist()
            for number, log10_p in zip(numbers, found, strict=True):
                log10_ps[number] = log10_p
            if outcome == Outcome.MARKED:
                scored = len(evidence.statistic.positions.places)
                self._marked_tokens.inc(scored)
                self._skipped_tokens.inc(sum(map(len, texts)) - scored)
                metrics.GREEN.inc(int(evidence.totals.sum()))
                metrics.EXPECTED_GREEN.inc(scored * watermark.trials_per_token * watermark.green_chance)
                for log10_p in found:
                    metrics.EVIDENCE.observe(-log10_p)
        return log10_ps


def _audit_record(reply: _Reply, log10_p: float | None, fingerprints: str | None) -> AuditRecord:
    entry, config = reply.entry, reply.entry.keyring.config
    threshold = config.threshold / len(config.keys)  # a detector tries every key
    return AuditRecord(
        time=timestamp(reply.ended),
        request_id=entry.request_id and printable(entry.request_id[:_LONGEST_ID]),
        choice=reply.choice,
        tenant=entry.tenant,
        model=entry.model,
        outcome=entry.decision.outcome.value,
        reason=entry.decision.reason,
        key_id=entry.decision.key_id,
        tokens=len(reply.token_ids),
        log10_p=None if log10_p is None else round(log10_p, 2),
        detected=log10_p is not None and log10_p <= math.log10(threshold),
        traffic=entry.traffic,
        fingerprints=fingerprints,
    )
