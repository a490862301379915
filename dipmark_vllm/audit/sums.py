"""An audit log, summed up by day and tenant. Clients' traffic is never added to any other."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC
from typing import Any

from dipmark_vllm.audit.lines import Line, traffic_of
from dipmark_vllm.audit.log import Traffic

LONG_REPLY = 200  # tokens, above which a reply is expected to be detectable
EVERY_TENANT = "(all)"  # no tenant can have this name

_COUNTS = ("tokens", "marked_tokens", "detected_tokens", "long_replies", "long_marked", "long_detected")
_SHARES = {
    "detected_token_share": ("detected_tokens", "tokens"),
    "marked_token_share": ("marked_tokens", "tokens"),
    "detected_share": ("long_detected", "long_replies"),
    "marked_share": ("long_marked", "long_replies"),
}


@dataclass
class Sums:
    traffic: Traffic
    day: str | None  # in UTC; a total has none
    tenant: str | None
    outcomes: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, line: Line) -> None:
        tokens, is_marked, is_detected = line["tokens"], line["outcome"] == "marked", line["detected"]
        self.outcomes[line["outcome"]] += 1
        self.counts["tokens"] += tokens
        self.counts["marked_tokens"] += tokens * is_marked
        self.counts["detected_tokens"] += tokens * is_detected
        if tokens > LONG_REPLY:
            self.counts["long_replies"] += 1
            self.counts["long_marked"] += is_marked
            self.counts["long_detected"] += is_detected

    def to_dict(self) -> dict[str, Any]:
        counts, refused = self.counts, self.outcomes["refused"]
        return {
            "day": self.day,
            "tenant": self.tenant,
            "traffic": self.traffic,
            "replies": self.outcomes.total() - refused,
            "refused": refused,
            "outcomes": self.outcomes,
            **{name: counts[name] for name in _COUNTS},
            **{
                name: counts[part] / counts[whole] if counts[whole] else None
                for name, (part, whole) in _SHARES.items()
            },
        }


def sum_up(lines: Iterable[Line]) -> list[Sums]:
    """By traffic, day and tenant, in that order."""
    sums: dict[tuple[Traffic, str, str], Sums] = {}
    for line in lines:
        key = traffic_of(line), line["time"].astimezone(UTC).date().isoformat(), line["tenant"] or ""
        if key not in sums:
            sums[key] = Sums(key[0], key[1], key[2] or None)
        sums[key].add(line)
    return [sums[key] for key in sorted(sums)]


def totals(daily: Iterable[Sums]) -> list[Sums]:
    """For each kind of traffic, every tenant's total, and then their sum."""
    sums: dict[tuple[Traffic, str | None], Sums] = {}
    for day in daily:
        for tenant in (day.tenant, EVERY_TENANT):
            total = sums.setdefault((day.traffic, tenant), Sums(day.traffic, None, tenant))
            total.outcomes += day.outcomes
            total.counts += day.counts
    return sorted(
        sums.values(), key=lambda each: (each.traffic, each.tenant == EVERY_TENANT, each.tenant or "")
    )
