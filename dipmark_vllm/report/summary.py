"""Many results at a glance: a row for each, as a list and as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from dipmark_vllm.detect.result import Detection, Verdict
from dipmark_vllm.report import wording

CSV_HEADER = ("name", "verdict", "result", "p_value", "log10_p", "key_id", "method", "warnings", "checked_at")

_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@dataclass(frozen=True)
class SummaryRow:
    name: str
    verdict: Verdict
    headline: str
    checked_at: str
    anchor: str = ""  # the id of its section, if it has one
    notes: list[str] = field(default_factory=list)  # its warnings, or its error
    p_value: float | None = None
    log10_p: float | None = None
    threshold: float = 0.0
    key_id: str = ""
    method: str = ""

    @classmethod
    def of(cls, name: str, length: int, result: Detection, checked_at: str, anchor: str = "") -> Self:
        headline = wording.headline(result, length)
        if result.error is not None:
            return cls(name, "error", headline, checked_at, anchor, [result.error])
        key_id = result.key_id if result.verdict == "watermarked" else ""
        figures = result.p_value, result.log10_p, result.threshold, key_id, result.method
        return cls(name, result.verdict, headline, checked_at, anchor, result.warnings, *figures)

    @property
    def status(self) -> str:
        """The style that it gets: marked, unread or plain."""
        if self.verdict == "watermarked":
            return "marked"
        return "unread" if self.notes else "plain"

    def cells(self) -> list[str | float | None]:
        name, notes = _as_text(self.name), _as_text(" ".join(self.notes))
        words = map(_as_text, (self.key_id, self.method))
        return [
            name,
            self.verdict,
            _as_text(self.headline),
            self.p_value,
            self.log10_p,
            *words,
            notes,
            self.checked_at,
        ]


@dataclass(frozen=True)
class Summary:
    rows: Sequence[SummaryRow]

    @property
    def by_urgency(self) -> list[SummaryRow]:
        return sorted(self.rows, key=lambda row: ("marked", "unread", "plain").index(row.status))

    @property
    def counts(self) -> Counter[str]:
        return Counter(row.status for row in self.rows)

    @property
    def chance_alarms(self) -> str:
        checked = [row for row in self.rows if row.verdict != "error"]
        return wording.chance_alarms(len(checked), max((row.threshold for row in checked), default=0))

    @property
    def csv(self) -> str:
        return csv_head() + csv_lines(row.cells() for row in self.rows)


def csv_head() -> str:
    return "\ufeff" + csv_lines([CSV_HEADER])  # without the mark, Excel misreads UTF-8


def csv_lines(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name such as "=HYPERLINK(…)", and turn "007" or "3-4" into a number."""
    is_at_risk = cell.lstrip().startswith(_FORMULA_STARTS) or (cell and not any(map(str.isalpha, cell)))
    return f"'{cell}" if is_at_risk else cell
