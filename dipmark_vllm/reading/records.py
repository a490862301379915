"""Files, folders and standard input as a stream of records. What cannot be read is a record too."""

import csv
import io
import json
import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TextIO

from dipmark_vllm.detect.batch import MAX_LENGTH
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading import replies
from dipmark_vllm.reading.documents import READERS, document_text

STDIN = "-"
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_SUFFIXES |= {".docx": "docx", ".pdf": "pdf", ".html": "html", ".htm": "html"}
_MAX_FILE_BYTES = 1 << 28  # of a document, a .json file, or one line
_LEADING_LINES = 4  # among which a file without a known suffix may show that it holds records
_TITLE_ROWS = 20  # that may stand above a CSV header
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(slots=True)
class Record:
    source: str
    content: str | list[int] | DipmarkError
    line: int | None = None
    id: Any = None
    choice: int | None = None

    def label(self) -> dict[str, Any]:
        fields = {"source": self.source, "line": self.line, "id": self.id, "choice": self.choice}
        return {name: value for name, value in fields.items() if value is not None}

    def __str__(self) -> str:
        source, *rest = self.label().items()
        return ", ".join([source[1], *(f"{name} {value}" for name, value in rest)])


def list_files(paths: Iterable[Path], skip: Collection[Path] = ()) -> Iterator[Path]:
    """`paths`, with each folder replaced by the files under it that are neither hidden nor in `skip`."""
    for path in paths:
        try:
            names = sorted(os.listdir(path)) if str(path) != STDIN else None
        except OSError:
            names = None  # a file, or else something whose reading will say what is wrong
        if names is None:
            yield path
            continue
        inside = (path / name for name in names if not name.startswith((".", "~$")))  # ~$ is Word's lock
        for each in inside:
            if each.is_dir() and not each.is_symlink():
                yield from list_files([each], skip)
            elif each.is_file() and each.resolve() not in skip:
                yield each


@dataclass(frozen=True)
class Reader:
    format: Literal["auto", "text", "jsonl", "json", "csv", "docx", "pdf", "html"] = "auto"
    text_field: str = "text"
    id_field: str = "id"
    encoding: str | None = None

    def read(self, path: Path) -> Iterator[Record]:
        source, empty = str(path), True
        try:
            with nullcontext(sys.stdin.buffer) if source == STDIN else path.open("rb") as file:
                for record in self._records(file, source, _SUFFIXES.get(path.suffix.lower(), "auto")):
                    empty = False
                    yield record
            if empty:
                raise DipmarkError("it is empty, or has no records")
        except DipmarkError as error:
            yield Record(source, error)
        except OSError as error:
            yield Record(source, DipmarkError(f"cannot read it: {error.strerror}"))
        except (UnicodeError, LookupError) as error:
            yield Record(source, DipmarkError(f"cannot decode it: {error}"))

    def _records(self, file: Any, source: str, by_suffix: str) -> Iterator[Record]:
        kind = by_suffix if self.format == "auto" else self.format
        head = file.peek(8)[:8]
        if kind == "auto" and head.startswith(b"%PDF-"):
            kind = "pdf"
        if kind in READERS:
            if data := _limited(file.read(_MAX_FILE_BYTES + 1)):
                yield Record(source, document_text(data, kind))
            return
        # A byte that cannot be decoded spoils its own record only.
        stream = io.TextIOWrapper(file, self.encoding or json.detect_encoding(head), "surrogateescape", "")
        try:
            yield from self._text_records(stream, source, kind)
        finally:
            stream.detach()

    def _text_records(self, stream: TextIO, source: str, kind: str) -> Iterator[Record]:
        lines = iter(lambda: _limited(stream.readline(_MAX_FILE_BYTES + 1)), "")
        head: list[str] = []
        if kind == "auto":  # records that were taken for prose would give a wrong verdict
            head = list(islice(iter(lambda: stream.readline(MAX_LENGTH + 1), ""), _LEADING_LINES))
            first = next((line for line in head if not line.isspace()), "")
            kind = "jsonl" if self._holds_records(first) else kind
        if kind == "jsonl":
            for number, line in enumerate(chain(head, lines), 1):
                if not line.isspace():
                    yield from self._json_records(line, source, number)
        elif kind == "csv":
            yield from self._csv_records(lines, source)
        elif kind == "json":
            if (text := _limited(stream.read(_MAX_FILE_BYTES + 1))).strip():
                yield from self._json_records(text, source, None)
        elif (text := _decoded("".join(head) + stream.read(MAX_LENGTH + 1))).strip():
            if kind == "auto" and self._holds_records(text):
                yield from self._json_records(text, source, None)
            else:
                yield Record(source, text)

    def _holds_records(self, text: str) -> bool:
        try:
            value = replies.unwrapped(json.loads(text)) if text.lstrip().startswith("{") else {}
        except (ValueError, RecursionError):
            return False
        return self.text_field in value or "token_ids" in value or replies.is_response(value)

    def _json_records(self, text: str, source: str, line: int | None) -> Iterator[Record]:
        try:
            value = json.loads(_decoded(text), parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            cause = (
                error if isinstance(error, DipmarkError) else DipmarkError(f"it is not valid JSON: {error}")
            )
            yield Record(source, cause, line)
            return
        is_list = isinstance(value, list) and line is None
        for index, item in enumerate(value if is_list else [value]):
            fields = item if isinstance(item, dict) else {}
            id_ = (
                fields.get("custom_id")
                if self.id_field == "id" and "custom_id" in fields
                else fields.get(self.id_field)
            )
            name = f"{source}[{index}]" if is_list else source
            try:
                contents = self._contents(replies.unwrapped(fields))
            except DipmarkError as error:
                contents = [error]
            for choice, content in enumerate(contents):
                yield Record(name, content, line, id_, choice if len(contents) > 1 else None)

    def _contents(self, fields: dict[str, Any]) -> list[Any]:
        text, ids = fields.get(self.text_field), fields.get("token_ids")
        if isinstance(text, str):  # before ids, as the text is what a verdict will be about
            return [text]
        if text is None and isinstance(ids, list):
            return [ids]
        if replies.is_response(fields):
            return [reply or DipmarkError("the reply has no text") for reply in replies.reply_texts(fields)]
        raise DipmarkError(
            f"it has no string `{self.text_field}` and no list `token_ids`, and is not an OpenAI response; "
            "name the field with --text-field"
        )

    def _csv_records(self, lines: Iterator[str], source: str) -> Iterator[Record]:
        csv.field_size_limit(_MAX_FILE_BYTES)
        head = list(islice(lines, _TITLE_ROWS))
        if not "".join(head).strip():
            return
        header_line, delimiter, names = self._csv_header(head)
        text_column = names.index(self.text_field.casefold())
        id_column = names.index(self.id_field.casefold()) if self.id_field.casefold() in names else None
        rows = csv.reader(chain(head[header_line:], lines), delimiter=delimiter, strict=True)
        while True:
            record = Record(source, "", header_line + rows.line_num + 1)
            try:
                if (row := next(rows, None)) is None:
                    return
                if not any(map(str.strip, row)):
                    continue
                if id_column is not None and id_column < len(row):
                    record.id = row[id_column].strip()
                if len(row) <= text_column or any(row[len(names) :]):
                    raise DipmarkError(
                        f"the row has {len(row)} cells and the header {len(names)}; check its quotes"
                    )
                record.content = _decoded(row[text_column])
            except csv.Error as error:
                last = header_line + rows.line_num
                record.content = DipmarkError(f"it is not valid CSV, up to line {last}: {error}")
            except DipmarkError as error:
                record.content = error
            yield record

    def _csv_header(self, head: list[str]) -> tuple[int, str, list[str]]:
        """The first line that has the text column, the delimiter under which it does, and its names."""
        for number, line in enumerate(head, 1):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = [cell.strip().casefold() for cell in cells]
                if names.count(self.text_field.casefold()) > 1:
                    raise DipmarkError(f"more than one column is called `{self.text_field}`")
                if self.text_field.casefold() in names:
                    return number, delimiter, names
        first_line = _decoded(head[0]).strip()
        raise DipmarkError(
            f"no column is called `{self.text_field}`; name one with --text-field: {first_line:.200}"
        )


def _limited(data: Any) -> Any:
    if len(data) > _MAX_FILE_BYTES:
        raise DipmarkError("it is larger than the limit of 256 MiB for a document, a .json file or a line")
    return data


def _decoded(text: str) -> str:
    if "\0" in text:
        raise DipmarkError("it is binary, not text")
    if not text.isascii() and _UNDECODED.search(text):
        raise DipmarkError("it is not UTF-8 or UTF-16 text; name its encoding, as in --encoding cp1252")
    return text
