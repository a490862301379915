"""Prometheus metrics, measured with the detector on the replies that leave the API process.

They do not take the workers' word for it, so a fault anywhere in the engine shows as missing evidence.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import numpy as np
from prometheus_client import Counter, Histogram
from vllm import RequestOutput, SamplingParams
from vllm.sampling_params import RequestOutputKind

from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.plugin.policy import Outcome, key_id_of, outcome_of
from dipmark_vllm.plugin.served import ServedKeys

_SCORING_DELAY_SECONDS = 0.25  # replies that end within it are scored in one batch

_REQUESTS = Counter("dipmark_requests", "Requests served, by what became of the watermark.", ["outcome"])
_TOKENS = Counter(
    "dipmark_tokens", "Tokens of marked replies, marked or skipped by the history.", ["outcome"]
)
_GREEN = Counter("dipmark_green", "Green outcomes in marked replies.")
_EXPECTED_GREEN = Counter("dipmark_expected_green", "Green outcomes that chance would give marked replies.")
_EVIDENCE = Histogram(
    "dipmark_reply_evidence", "-log10 p of each marked reply.", buckets=[2**n for n in range(7)]
)

Outputs = AsyncGenerator[RequestOutput, None]


class Meter:
    """Stands in for the engine client's `generate`, and passes its outputs on unchanged."""

    def __init__(self, generate: Callable[..., Outputs], served: ServedKeys) -> None:
        self._generate, self._served = generate, served
        self._unscored: dict[str, list[list[int]]] = defaultdict(list)  # by key id
        for outcome in Outcome:  # a series that starts at zero has a rate
            _REQUESTS.labels(outcome.value)
        self._marked_tokens, self._skipped_tokens = _TOKENS.labels("marked"), _TOKENS.labels("skipped")

    async def __call__(
        self, prompt: Any, sampling_params: SamplingParams, *rest: Any, **options: Any
    ) -> Outputs:
        replies: dict[int, list[int]] = defaultdict(list)
        outcome, is_delta = None, sampling_params.output_kind == RequestOutputKind.DELTA
        try:
            async with aclosing(self._generate(prompt, sampling_params, *rest, **options)) as outputs:
                async for output in outputs:
                    if outcome is None:  # only now is the request admitted, and stamped
                        outcome = outcome_of(sampling_params, self._served)
                        _REQUESTS.labels(outcome.value).inc()
                    if outcome == Outcome.MARKED:
                        for choice in output.outputs:
                            reply = replies[choice.index]
                            reply[len(reply) if is_delta else 0 :] = choice.token_ids
                    yield output
        finally:
            if replies:
                if not self._unscored:
                    asyncio.get_running_loop().call_later(_SCORING_DELAY_SECONDS, self._score)
                self._unscored[key_id_of(sampling_params, self._served)] += replies.values()

    def _score(self) -> None:
        while self._unscored:
            key_id, replies = self._unscored.popitem()
            watermark = self._served.keys[key_id].watermark
            evidence = Evidence(watermark, [np.array(reply, np.uint32) for reply in replies], search=False)
            self._marked_tokens.inc(evidence.scored.sum())
            self._skipped_tokens.inc(sum(map(len, replies)) - evidence.scored.sum())
            _GREEN.inc(evidence.green.sum())
            _EXPECTED_GREEN.inc(evidence.trials.sum() * watermark.green_chance)
            for log_p in evidence.log_p.tolist():
                _EVIDENCE.observe(-log_p / math.log(10))
