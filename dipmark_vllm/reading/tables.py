"""Records in the rows of a table: a CSV file, or a spreadsheet's sheet."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Self

from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.decoding import decoded
from dipmark_vllm.reading.quotations import with_quotations
from dipmark_vllm.reading.record import MAX_FILE_BYTES, FieldNames, Record

Row = Sequence[str]

_TITLE_ROWS = 20  # that may stand above a header
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Header:
    place: int  # among the table's rows
    columns: list[str]
    names: FieldNames

    @classmethod
    def find(cls, rows: Sequence[Row], names: FieldNames) -> Self | None:
        """The first row that names the text column. One that says nothing else may be only a title."""
        found = None
        for place, row in enumerate(rows[:_TITLE_ROWS]):
            columns = [cell.strip().casefold() for cell in row]
            if columns.count(names.text.casefold()) > 1 and found is None:
                raise DipmarkError(f"more than one column is called `{names.text}`")
            if names.text.casefold() not in columns:
                continue
            if sum(map(bool, columns)) > 1:
                return cls(place, columns, names)
            # Under a lone name, a cell further right shows that the name was a title.
            found = found or cls(place, columns[: columns.index(names.text.casefold()) + 1], names)
        return found

    @property
    def named_columns(self) -> int:
        return sum(map(bool, self.columns))

    def records(self, row: Row, source: str, line: int) -> Iterable[Record]:
        """The row's own text, and then what it quotes. An empty row has none."""
        if not any(map(str.strip, row)):
            return ()
        cells = dict(zip(self.columns, row, strict=False))
        record_id = cells.get(self.names.id.casefold())
        record = Record(source, Document(""), line, record_id and record_id.strip(), fields=cells)
        text = cells.get(self.names.text.casefold())
        try:
            if text is None or any(row[len(self.columns) :]):
                raise DipmarkError(
                    f"the row has {len(row)} cells and the header {len(self.columns)}; check its quotes, and "
                    "that a title was not taken for the header"
                )
            prompt = cells.get(self.names.prompt.casefold()) if self.names.prompt != self.names.text else None
            record.text = Document(decoded(text), prompt or None)
        except DipmarkError as error:
            record.text = error
        return with_quotations(record)


def csv_records(lines: Iterator[str], source: str, names: FieldNames) -> Iterator[Record]:
    csv.field_size_limit(MAX_FILE_BYTES)
    head = list(islice(lines, _TITLE_ROWS))
    if not "".join(head).strip():
        return
    header, delimiter = _csv_header(head, names)
    lines_before = header.place + 1
    rows = csv.reader(chain(head[lines_before:], lines), delimiter=delimiter, strict=True)
    while True:
        line = lines_before + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            cause = f"it is not valid CSV, up to line {lines_before + rows.line_num}: {error}"
            yield Record(source, DipmarkError(cause), line)
            continue
        yield from header.records(row, source, line)


def _csv_header(head: list[str], names: FieldNames) -> tuple[Header, str]:
    """The header that names the most columns, and the delimiter under which it does."""
    candidates = []
    for delimiter in _DELIMITERS:
        rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in head]
        if header := Header.find(rows, names):
            candidates.append((header, delimiter))
    if not candidates:
        first_line = decoded(head[0]).strip()
        raise DipmarkError(
            f"no column is called `{names.text}`; give the column with the writing that name. The first row "
            f"is: {first_line:.200} (in a terminal: name the column with --text-field)"
        )

    def merit(candidate: tuple[Header, str]) -> tuple[int, int]:
        header, delimiter = candidate
        return header.named_columns, head[header.place].count(delimiter)

    return max(candidates, key=merit)
