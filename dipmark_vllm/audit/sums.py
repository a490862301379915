"""An audit log, summed up by day and tenant."""

import gzip
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dipmark_vllm.errors import DipmarkError

LONG_REPLY = 200  # tokens, above which a reply is expected to be detectable


@dataclass
class Sums:
    day: str  # in UTC
    tenant: str | None
    outcomes: Counter[str] = field(default_factory=Counter)
    long_replies: int = 0
    long_marked: int = 0
    long_detected: int = 0

    def add(self, outcome: str, tokens: int, is_detected: bool) -> None:
        self.outcomes[outcome] += 1
        if tokens > LONG_REPLY:
            self.long_replies += 1
            self.long_marked += outcome == "marked"
            self.long_detected += is_detected

    def to_dict(self) -> dict[str, Any]:
        shares = {"marked_share": self.long_marked, "detected_share": self.long_detected}
        return vars(self) | {
            name: count / self.long_replies if self.long_replies else None for name, count in shares.items()
        }


def sum_up(paths: Iterable[Path]) -> tuple[list[Sums], list[str]]:
    """The sums, and the place of each line that is not a record."""
    sums: dict[tuple[str, str], Sums] = {}
    bad_lines = []
    for path in paths:
        for number, line in enumerate(_lines(path), 1):
            if line.isspace():
                continue
            try:
                record = json.loads(line)
                day, tenant = str(record["time"])[:10], str(record["tenant"] or "")
                fields = str(record["outcome"]), int(record["tokens"]), record["detected"] is True
            except (ValueError, KeyError, TypeError, RecursionError):
                bad_lines.append(f"{path}, line {number}")
                continue
            sums.setdefault((day, tenant), Sums(day, tenant or None)).add(*fields)
    return [sums[key] for key in sorted(sums)], bad_lines


def _lines(path: Path) -> Iterator[str]:
    """Rotated logs are often compressed."""
    opener: Any = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from file
    except (OSError, EOFError) as error:
        raise DipmarkError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
