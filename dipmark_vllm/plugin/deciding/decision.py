"""What becomes of a request. It is decided once, in the API process, and carried to the worker.

vLLM overwrites `watermarking` on the way there, so the decision travels as a stamp in `extra_args`. The stamp
is `bytes`, which no JSON or protobuf request can hold. So a client cannot forge one, on any front end.
"""

import json
from copy import copy
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm import SamplingParams

STAMP = "dipmark_outcome"


class Outcome(StrEnum):
    MARKED = "marked"
    BELOW_FLOOR = "below_floor"  # drawn with the key, under settings that leave little to mark
    OPTED_OUT = "opted_out"
    UNMARKABLE = "unmarkable"
    SCORING = "scoring"
    REFUSED = "refused"


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    reason: str
    key_id: str | None = None  # where the reply is drawn with a key
    draw_fingerprint: str | None = None
    raised: dict[str, float] = field(default_factory=dict)  # the settings that replace the request's own
    is_final: bool = False  # our endpoint plugin made it, for params that nobody else holds


class Refusal(ValueError):
    """`reason` is a fixed word, fit for a log. The message may quote the request."""

    def __init__(self, reason: str, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.reason = reason
        self.status = status


def stamp(params: "SamplingParams", decision: Decision | None) -> None:
    """None removes any stamp."""
    # A new dict: the old one may be the caller's, or shared with a shallow clone.
    arguments = {name: value for name, value in (params.extra_args or {}).items() if name != STAMP}
    if decision is not None:
        arguments[STAMP] = json.dumps(vars(decision)).encode()
    params.extra_args = arguments


def stamped(params: "SamplingParams") -> Decision | None:
    value = (params.extra_args or {}).get(STAMP)
    return _parsed(value) if isinstance(value, bytes) else None


def final_decision(params: "SamplingParams") -> Decision | None:
    decision = stamped(params)
    return decision if decision is not None and decision.is_final else None


def as_decided(params: "SamplingParams", decision: Decision) -> "SamplingParams":
    """A stamped copy, with any raised settings in place of the request's own."""
    decided = copy(params)
    for name, value in decision.raised.items():
        setattr(decided, name, value)
    stamp(decided, decision)
    return decided


@lru_cache(256)
def _parsed(value: bytes) -> Decision:
    fields = json.loads(value)
    return Decision(Outcome(fields.pop("outcome")), **fields)
