"""Many results at a glance: a row for each, as a list and as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Self

from dipmark_vllm.detect.result import Detection, Verdict
from dipmark_vllm.detect.texts import Pool
from dipmark_vllm.reading.record import Record
from dipmark_vllm.report import wording
from dipmark_vllm.report.sharing import SharedPassages

CSV_HEADER = (
    *("name", "verdict", "result", "p_value", "log10_p", "key_id", "method", "warnings", "checked_at"),
    *("part", "folder", "other_keys", "marked_members", "shared_with", "excluded_characters", "tenants"),
)

_STATUSES = ("marked", "in-part", "unread", "plain")  # the most urgent first
_FORMULA_STARTS = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


@dataclass(frozen=True)
class SummaryRow:
    name: str  # it leads with the file's own name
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
    folder: str = ""  # the folders, archives and e-mails that the file lies in
    file: str = ""  # what it shares with every other text of its file, or of its record in a file of many
    part: str = ""  # empty for the author's own text
    parts: list["SummaryRow"] = field(default_factory=list)
    other_keys: str = ""
    tenants: str = ""  # of all the keys that were found
    marked_members: str = ""
    shared_with: int | None = None
    excluded_characters: int | None = None
    prints: list[int] = field(default_factory=list)  # of its marked wording

    @classmethod
    def of(cls, record: Record, length: int, result: Detection, checked_at: str, anchor: str = "") -> Self:
        is_group = isinstance(record.text, Pool)
        folder, _, file_name = ("", "", record.source) if is_group else record.source.rpartition("/")
        row = cls(
            str(replace(record, source=file_name)),
            result.verdict,
            wording.headline(record, result, length),
            checked_at,
            anchor,
            result.warnings if result.error is None else [result.error],
            folder=folder,
            file=record.file,
            part=str(record.part or ""),
        )
        if result.error is not None:
            return row
        tenants = [result.key_tenant, *(key.key_tenant for key in result.other_keys or ())]
        return replace(
            row,
            p_value=result.p_value,
            log10_p=result.log10_p,
            threshold=result.threshold,
            key_id=result.key_id if row.is_marked else "",
            method=result.method,
            other_keys=", ".join(key.key_id for key in result.other_keys or ()),
            tenants=", ".join(dict.fromkeys(filter(None, tenants))),
            marked_members="; ".join(map(str, wording.marked_members(record, result).values())),
            shared_with=result.shared_with,
            excluded_characters=result.excluded.length if result.excluded else None,
        )

    @property
    def is_marked(self) -> bool:
        return self.verdict == "watermarked"

    @property
    def with_parts(self) -> list["SummaryRow"]:
        return [self, *self.parts]

    @property
    def status(self) -> str:
        """The style that it gets. Only the author's own text can make it `marked`."""
        if self.is_marked and not self.part:
            return "marked"
        if any(row.is_marked for row in self.with_parts):
            return "in-part"
        return "unread" if any(row.notes for row in self.with_parts) else "plain"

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
            _as_text(self.part),
            _as_text(self.folder),
            _as_text(self.other_keys),
            _as_text(self.marked_members),
            self.shared_with,
            self.excluded_characters,
            _as_text(self.tenants),
        ]


def compared(rows: Sequence[SummaryRow]) -> list[SummaryRow]:
    """Rows from separate requests, with `shared_with` counted over them all."""
    shared = SharedPassages()
    for row in rows:
        for each in row.with_parts:
            shared.add(each.file, each.prints)

    def counted(row: SummaryRow) -> SummaryRow:
        return replace(row, shared_with=shared.others(row.prints))

    return [replace(counted(row), parts=list(map(counted, row.parts))) for row in rows]


class MarkedFiles:
    """Counts the files that are marked only in a part. It holds nothing of unmarked ones."""

    def __init__(self, rows: Iterable[SummaryRow] = ()) -> None:
        self._by_status: dict[str, set[str]] = {"marked": set(), "in-part": set()}
        for row in rows:
            self.add(row)

    def add(self, row: SummaryRow) -> None:
        if row.status in self._by_status:
            self._by_status[row.status].add(row.file)

    @property
    def only_in_a_part(self) -> int:
        return len(self._by_status["in-part"] - self._by_status["marked"])


@dataclass(frozen=True)
class Summary:
    rows: Sequence[SummaryRow]

    @property
    def by_urgency(self) -> list[SummaryRow]:
        return sorted(self.rows, key=lambda row: _STATUSES.index(row.status))

    @property
    def counts(self) -> Counter[str]:
        return Counter(row.status for row in self.rows)

    @property
    def only_in_a_part(self) -> int:
        return MarkedFiles(self.rows).only_in_a_part

    @cached_property
    def shared_folder(self) -> str:
        """It is said once, so that it buries no row's name."""
        levels = zip(*(row.folder.split("/") for row in self.rows), strict=False)
        return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))

    def folder_of(self, row: SummaryRow) -> str:
        return row.folder.removeprefix(self.shared_folder).strip("/")

    @property
    def results(self) -> list[SummaryRow]:
        return [each for row in self.rows for each in row.with_parts]

    @property
    def sharing(self) -> int:
        return sum(bool(row.shared_with) for row in self.results)

    @property
    def chance_alarms(self) -> str:
        checked = [row for row in self.results if row.verdict != "error"]
        return wording.chance_alarms(len(checked), max((row.threshold for row in checked), default=0))

    @property
    def csv(self) -> str:
        return csv_head() + csv_lines(row.cells() for row in self.results)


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
