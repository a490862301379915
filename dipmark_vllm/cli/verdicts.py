"""How `dipmark detect` prints its results, and gathers its report."""

import json
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

import typer

from dipmark_vllm.detect import Detection
from dipmark_vllm.display import printable
from dipmark_vllm.outputs import writing
from dipmark_vllm.reading.record import Record
from dipmark_vllm.report import wording
from dipmark_vllm.report.section import Gatherer, Section, now
from dipmark_vllm.report.summary import MarkedFiles, Summary, SummaryRow

_PASSAGES_SHOWN = 10
_WIDTH = 100
_REPORT_IN_MEMORY = 1 << 25
_COLOURS = {"marked": "yellow", "in-part": "magenta", "unread": "red", "plain": None}


class Printer:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._verdicts: Counter[str] = Counter()
        self._part_verdicts: Counter[str] = Counter()
        self._marked_files = MarkedFiles()
        self._gatherer = Gatherer(_print_section)
        self._with_warnings = 0
        self._sharing = 0
        self._threshold = 0.0
        self._missed_without_model = False

    @property
    def had_errors(self) -> bool:
        return self._verdicts["error"] > 0

    def add(self, record: Record, result: Detection) -> None:
        is_own_or_error = record.part is None or result.error is not None
        (self._verdicts if is_own_or_error else self._part_verdicts)[result.verdict] += 1
        section = Section(record, result)
        if result.verdict == "watermarked":
            self._marked_files.add(section.row)
        if result.error is not None:
            print(printable(f"dipmark: {record}: {result.error}"), file=sys.stderr)
        else:
            self._threshold = result.threshold
            self._with_warnings += bool(result.warnings)
            self._sharing += bool(result.shared_with)
            self._missed_without_model |= result.verdict != "watermarked" and result.model is None
        if self._as_json:
            sys.stdout.write(json.dumps(_fields(record, result)) + "\n")
        elif result.error is None:
            self._gatherer.add(section)

    def finish(self) -> None:
        self._gatherer.flush()
        sys.stdout.flush()
        checked = self._verdicts.total() - self._verdicts["error"] + self._part_verdicts.total()
        is_batch = self._verdicts.total() > 1
        notes: list[str] = []
        if is_batch:
            notes.append(wording.tally(self._verdicts, self._with_warnings))
        if self._part_verdicts["watermarked"] or (is_batch and self._part_verdicts):
            notes.append(wording.tally_of_parts(self._part_verdicts, self._marked_files.only_in_a_part))
        if self._sharing:
            notes.append(f"{wording.tally_of_shared(self._sharing)} See --exclude.")
        if notes:
            notes.append(wording.chance_alarms(checked, self._threshold))
        if checked and not self._as_json:
            notes.append(f"{wording.MARK_MEANS} {wording.NO_MARK_MEANS}")
        if self._missed_without_model and (notes or not self._as_json):
            notes.append(wording.MODEL_HINT)
        for note in notes:
            print(
                textwrap.fill(note, _WIDTH, break_on_hyphens=False),
                file=sys.stderr if self._as_json else sys.stdout,
            )
        sys.stdout.flush()


class Report:
    """The page opens with a summary, so its sections wait until the last one is known."""

    def __init__(self, path: Path, key_ids: Sequence[str]) -> None:
        self._path = path
        self._key_ids = key_ids
        self._rows: list[SummaryRow] = []
        self._numbers = count(1)
        self._gatherer = Gatherer(self._write)
        self._sections = SpooledTemporaryFile(_REPORT_IN_MEMORY, "w+", encoding="utf-8", newline="")  # noqa: SIM115

    def add(self, record: Record, result: Detection) -> None:
        self._gatherer.add(Section(record, result, self._key_ids, now(), f"text-{next(self._numbers)}"))

    def _write(self, section: Section) -> None:
        from dipmark_vllm.report.pages import section_html

        self._rows.append(section.row)
        self._sections.write(section_html(section))

    def finish(self) -> None:
        from dipmark_vllm.report.pages import report_page

        self._gatherer.flush()
        with self._sections, writing(self._path, "report") as file:
            self._sections.seek(0)
            pieces = report_page(Summary(self._rows), iter(lambda: self._sections.read(1 << 20), ""))
            file.writelines(piece.encode(errors="replace") for piece in pieces)
        print(printable(f"Wrote {self._path}."), file=sys.stderr)


def _fields(record: Record, result: Detection) -> dict[str, Any]:
    fields = record.label() | result.to_dict()
    if record.members and result.verdict == "watermarked":
        marked = wording.marked_members(record, result)
        fields["marked_members"] = [{"member": place} | member.label() for place, member in marked.items()]
    return fields


def _print_section(section: Section) -> None:
    if section.record.part and section.holds_nothing():
        typer.echo(f"{_title(section)}\n")
        parts = section.parts
    else:
        _print_in_full(section)
        parts = section.notable_parts
    for part in parts:
        _print_section(part)


def _title(section: Section) -> str:
    row = replace(section.row, parts=[])  # its colour is that of its own verdict
    headline = typer.style(f"{row.headline} ({row.verdict})", fg=_COLOURS[row.status], bold=True)
    return f"{printable(section.record)}: {headline}"


def _print_in_full(section: Section) -> None:
    result = section.result
    lines = [
        *([wording.shared(result.shared_with)] if result.shared_with else []),
        *section.findings,
        *(f"Warning: {warning}" for warning in result.warnings),
    ]
    for quote in section.quotes:
        lines.append(f"Strongest sentence{_bracketed(quote.label)}: “{' '.join(quote.words.split())}”")
    unit = "tokens" if section.text is None else "characters"
    for passage in result.passages[:_PASSAGES_SHOWN]:
        start, end = section.span_of(passage)
        lines.append(f"Marked: {unit} {start:,} to {end:,}{_bracketed(section.label_of(passage))}")
    if len(result.passages) > _PASSAGES_SHOWN:
        lines.append(f"--json and --html give all {len(result.passages):,} passages.")
    lines += wording.figures(result)
    if section.quiet_parts:
        lines.append(wording.also_checked(section.quiet_parts))
    typer.echo(f"{_title(section)}\n" + "".join(f"  {printable(line)}\n" for line in lines))
    if result.tokens and section.text is not None:
        runs = (
            typer.style(printable(run.text.replace("\r", "")), _colour(run.green_share))
            for run in section.runs()
        )
        typer.echo("".join(runs) + "\n", color=True)


def _bracketed(label: str) -> str:
    return label and f" ({label})"


def _colour(green_share: float | None) -> str | None:
    if green_share is None or green_share == 0.5:
        return None
    return "green" if green_share > 0.5 else "red"
