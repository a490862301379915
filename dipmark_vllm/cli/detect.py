"""`dipmark detect`: check texts for the mark."""

import json
import os
import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dipmark_vllm.cli.options import ConfigOption
from dipmark_vllm.cli.outputs import check_destinations, writing
from dipmark_vllm.cli.reading import (
    EncodingOption,
    FormatOption,
    IdFieldOption,
    TextFieldOption,
    input_files,
    printable,
    with_progress,
)
from dipmark_vllm.errors import DipmarkError

if TYPE_CHECKING:
    from dipmark_vllm.detect import Detection, Detector
    from dipmark_vllm.detect.result import Detail
    from dipmark_vllm.reading.records import Record
    from dipmark_vllm.verifier.client import RemoteDetector

Checked = tuple["Record", "Detection"]

_PASSAGES_SHOWN = 10


def detect(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="FILE", readable=False, help="Files or folders. None, or -, is standard input."
        ),
    ] = None,
    config: ConfigOption = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Ask a verifier, with $DIPMARK_API_KEY, in place of a config."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a text.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report page.")] = None,
    show_tokens: Annotated[
        bool, typer.Option("--show-tokens", help="Colour each token. This discloses bits of the key.")
    ] = False,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="P", show_default="the config's, or 1e-4", help="The false-alarm rate."),
    ] = None,
    passages: Annotated[bool, typer.Option(help="Search long texts for marked passages.")] = True,
    format_: FormatOption = "auto",
    text_field: TextFieldOption = "text",
    id_field: IdFieldOption = "id",
    encoding: EncodingOption = None,
) -> None:
    """Check texts for the watermark. Exits 0 whatever the verdict, and 2 if any input was bad."""
    # Detection multiplies no matrices, and starting NumPy's and SciPy's thread pools slows a short run.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from dipmark_vllm.reading.records import STDIN, Reader
    from dipmark_vllm.verifier import wording

    if not paths and sys.stdin.isatty():
        raise DipmarkError("Name a file or folder to check, or pipe text in.")
    files = input_files(paths or [Path(STDIN)], config)
    detector = _detector(config, server, threshold, passages)
    reader = Reader(format_, text_field, id_field, encoding)
    records, sent = tee(chain.from_iterable(map(reader.read, files)))
    detail: Detail | None = "tokens" if show_tokens else "curve" if html else None
    results = detector.detect_many((record.content for record in sent), detail)

    verdicts: Counter[str] = Counter()
    threshold = 0.0

    def shown() -> Iterator[Checked]:
        nonlocal threshold
        # Results come first, so that the detector has taken a record before it is paired.
        for result, record in with_progress(
            zip(results, records, strict=True), "Checked", not sys.stdout.isatty()
        ):
            verdicts[result.verdict] += 1
            if result.error is None:
                threshold = result.threshold
            else:
                print(printable(f"dipmark: {record}: {result.error}"), file=sys.stderr)
            if as_json:
                sys.stdout.write(json.dumps(record.label() | result.to_dict()) + "\n")
            elif result.error is None:
                _print_result(record, result)
            yield record, result

    if html:
        check_destinations(html, None, config, files)
        _write_report(html, shown())
    else:
        for _ in shown():
            pass
    sys.stdout.flush()
    if verdicts.total() > 1:
        print(
            wording.summary(verdicts, threshold),
            file=sys.stderr if as_json else sys.stdout,
        )
    if not as_json and verdicts.total() > verdicts["error"]:
        print(textwrap.fill(" ".join(wording.MEANING), 100))
    if verdicts["error"]:
        raise typer.Exit(2)


def _detector(
    config: Path | None, server: str | None, threshold: float | None, passages: bool
) -> "Detector | RemoteDetector":
    if server is None:
        from dipmark_vllm.detect import Detector

        return Detector.from_config(config, threshold=threshold, passage_search=passages)
    if config or threshold is not None or not passages:
        raise DipmarkError(
            "--config, --threshold and --no-passages do not go with --server: the verifier sets them."
        )
    from dipmark_vllm.verifier.client import RemoteDetector

    return RemoteDetector(server)


def _print_result(record: "Record", result: "Detection") -> None:
    from dipmark_vllm.verifier import wording

    colour = "yellow" if result.verdict == "watermarked" else None
    headline = typer.style(f"{wording.HEADLINES[result.verdict]} ({result.verdict})", fg=colour, bold=True)
    lines, text = wording.findings(result), record.content
    for passage in result.passages[:_PASSAGES_SHOWN]:
        if isinstance(text, str):
            words = " ".join(text[passage.start : passage.end].split())
            excerpt = words if len(words) < 60 else f"{words[:28]}…{words[-28:]}"
            lines.append(f"Marked: characters {passage.start:,} to {passage.end:,}, “{excerpt}”")
        else:
            lines.append(f"Marked: tokens {passage.start:,} to {passage.end:,}")
    if len(result.passages) > _PASSAGES_SHOWN:
        lines.append(f"--json and --html give all {len(result.passages):,} passages.")
    typer.echo(f"{printable(record)}: {headline}\n" + "".join(f"  {printable(line)}\n" for line in lines))
    if result.tokens and isinstance(text, str):
        from dipmark_vllm.verifier.report import Section

        runs = (
            typer.style(
                printable(run.replace("\r", "")),
                None if share in (None, 0.5) else "green" if share > 0.5 else "red",
            )
            for run, _, share in Section("", text, result).runs()
        )
        typer.echo("".join(runs) + "\n", color=True)


def _write_report(path: Path, checked: Iterable[Checked]) -> None:
    from dipmark_vllm.verifier.report import Section, report_page

    sections = (Section(str(record), record.content, result) for record, result in checked)
    first = next(sections)  # so that a verifier that cannot be reached leaves an older report alone
    with writing(path), path.open("w", encoding="utf-8", errors="replace", newline="") as page:
        page.writelines(report_page(chain([first], sections)))
    print(f"Wrote {path}.", file=sys.stderr)


def register(app: typer.Typer) -> None:
    app.command()(detect)
