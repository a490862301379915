"""How `dipmark detect` prints its results, and gathers its report."""

import json
import sys
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import SpooledTemporaryFile

import typer

from dipmark_vllm.detect import Detection
from dipmark_vllm.display import printable
from dipmark_vllm.outputs import writing
from dipmark_vllm.reading.record import Record
from dipmark_vllm.report import wording
from dipmark_vllm.report.section import Section, now
from dipmark_vllm.report.summary import Summary, SummaryRow

_PASSAGES_SHOWN = 10
_WIDTH = 100
_REPORT_IN_MEMORY = 1 << 25
_COLOURS = {"marked": "yellow", "unread": "red", "plain": None}


class Printer:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._verdicts: Counter[str] = Counter()
        self._with_warnings = 0
        self._threshold = 0.0
        self._missed_by_count = False

    @property
    def had_errors(self) -> bool:
        return self._verdicts["error"] > 0

    def add(self, record: Record, result: Detection) -> None:
        self._verdicts[result.verdict] += 1
        if result.error is not None:
            print(printable(f"dipmark: {record}: {result.error}"), file=sys.stderr)
        else:
            self._threshold = result.threshold
            self._with_warnings += bool(result.warnings)
            self._missed_by_count |= result.verdict != "watermarked" and result.model is None
        if self._as_json:
            sys.stdout.write(json.dumps(record.label() | result.to_dict()) + "\n")
        elif result.error is None:
            _print_section(Section(record, result))

    def finish(self) -> None:
        sys.stdout.flush()
        checked = self._verdicts.total() - self._verdicts["error"]
        notes: list[str] = []
        if self._verdicts.total() > 1:
            notes += (
                wording.tally(self._verdicts, self._with_warnings),
                wording.chance_alarms(checked, self._threshold),
            )
        if checked and not self._as_json:
            notes.append(f"{wording.MARK_MEANS} {wording.NO_MARK_MEANS}")
        if self._missed_by_count and (notes or not self._as_json):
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
        self._sections = SpooledTemporaryFile(_REPORT_IN_MEMORY, "w+", encoding="utf-8", newline="")  # noqa: SIM115

    def add(self, record: Record, result: Detection) -> None:
        from dipmark_vllm.report.pages import section_html

        section = Section(record, result, self._key_ids, now(), f"text-{len(self._rows) + 1}")
        self._rows.append(section.row)
        self._sections.write(section_html(section))

    def finish(self) -> None:
        from dipmark_vllm.report.pages import report_page

        with self._sections, writing(self._path, "report") as file:
            self._sections.seek(0)
            pieces = report_page(Summary(self._rows), iter(lambda: self._sections.read(1 << 20), ""))
            file.writelines(piece.encode(errors="replace") for piece in pieces)
        print(printable(f"Wrote {self._path}."), file=sys.stderr)


def _print_section(section: Section) -> None:
    result, row = section.result, section.row
    lines = [
        *wording.findings(result, section.length),
        *(f"Warning: {warning}" for warning in result.warnings),
    ]
    for passage in section.passages[:_PASSAGES_SHOWN]:
        if section.text is None:
            lines.append(f"Marked: tokens {passage.start:,} to {passage.end:,}")
        else:
            lines.append(
                f"Marked: characters {passage.start:,} to {passage.end:,}, “{section.excerpt(passage, 60)}”"
            )
    if len(result.passages) > _PASSAGES_SHOWN:
        lines.append(f"--json and --html give all {len(result.passages):,} passages.")
    lines += wording.figures(result, section.length)
    headline = typer.style(f"{row.headline} ({result.verdict})", fg=_COLOURS[row.status], bold=True)
    typer.echo(f"{printable(row.name)}: {headline}\n" + "".join(f"  {printable(line)}\n" for line in lines))
    if result.tokens and section.text is not None:
        runs = (
            typer.style(printable(run.text.replace("\r", "")), _colour(run.green_share))
            for run in section.runs()
        )
        typer.echo("".join(runs) + "\n", color=True)


def _colour(green_share: float | None) -> str | None:
    if green_share is None or green_share == 0.5:
        return None
    return "green" if green_share > 0.5 else "red"
