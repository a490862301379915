"""`dipmark calibrate`: measure false alarms on the user's own human text."""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dipmark_vllm.cli.listing import print_tables
from dipmark_vllm.cli.options import ConfigOption, NoModelOption, PlotOption, WithModelOption, model_choice
from dipmark_vllm.cli.progress import with_progress
from dipmark_vllm.cli.reading import EncodingOption, FormatOption, TextFieldOption, input_files
from dipmark_vllm.display import printable
from dipmark_vllm.outputs import check_output, save_plot

if TYPE_CHECKING:
    from dipmark_vllm.detect.calibration import Calibration, Rate
    from dipmark_vllm.reading.record import Record


def calibrate(
    corpus: Annotated[
        list[Path],
        typer.Argument(metavar="CORPUS", readable=False, hidden=True),
    ],
    config: ConfigOption = None,
    rate: Annotated[
        float | None,
        typer.Option(
            metavar="P", show_default="the config's threshold", help="The false-alarm rate you want."
        ),
    ] = None,
    fresh_keys: Annotated[
        int, typer.Option(min=2, max=10_000, metavar="N", help="How many random keys to compare yours with.")
    ] = 100,
    split: Annotated[
        int | None,
        typer.Option(min=100, metavar="N", help="Cut long texts into pieces of about N characters."),
    ] = None,
    with_model: WithModelOption = None,
    no_model: NoModelOption = False,
    plot: PlotOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    format_: FormatOption = "auto",
    text_field: TextFieldOption = "text",
    encoding: EncodingOption = None,
) -> None:
    """Measure false alarms on human text, and recommend a threshold.

    CORPUS is files or folders of human text.
    """
    from dipmark_vllm.detect import Detector, calibration
    from dipmark_vllm.reading.reader import Reader
    from dipmark_vllm.reading.record import FieldNames

    check_output(plot, "plot")
    files = input_files(corpus, config)
    detector = Detector.from_config(config, model=model_choice(with_model, no_model))
    reader = Reader(format_, FieldNames(text_field), encoding)
    records = _in_pieces(chain.from_iterable(map(reader.read, files)), split)
    errors = []

    def left_out(record: "Record", error: Exception) -> None:
        errors.append(error)
        print(printable(f"dipmark: {record}: {error}"), file=sys.stderr)

    shown = with_progress(records, "Texts")
    result = calibration.calibrate(detector, shown, rate, fresh_keys, lambda record: record.text, left_out)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        _print(result)
    if plot:
        from dipmark_vllm.measure.calibration_plot import plot as draw

        save_plot(draw(result), plot)
    if errors:
        raise typer.Exit(2)


def _in_pieces(records: Iterable["Record"], size: int | None) -> Iterator["Record"]:
    from dipmark_vllm.detect import Document
    from dipmark_vllm.detect.calibration import split

    for record in records:
        content = record.text.content if isinstance(record.text, Document) else None
        if not isinstance(content, str) or (size is None and content.strip()):
            yield record
        elif content.strip() and size is not None:
            yield from (replace(record, text=Document(piece)) for piece in split(content, size))


def _print(result: "Calibration") -> None:
    from rich.console import Console
    from rich.table import Table

    def cell(rate: "Rate") -> str:
        return f"{rate.realised:.2g} ({rate.low:.2g} to {rate.high:.2g})"

    title = f"False alarms on {result.texts:,} texts, with 95% intervals"
    table = Table(
        "declared", "your key", f"{result.fresh_keys} fresh keys", "worst key", title=title, box=None
    )
    for level in result.levels:
        table.add_row(f"{level.declared:g}", cell(level.own), cell(level.fresh), f"{level.worst_fresh:.2g}")
    print_tables(table, "")
    console = Console(highlight=False, markup=False)
    if any(level.own.low > level.declared for level in result.levels):
        console.print(
            "Your key raises more alarms than declared: it favours phrases that this corpus repeats, "
            "or the corpus holds marked text."
        )
    if result.enough_texts:
        basis = f"This keeps false alarms at or below {result.rate:g} on such text, with 95% confidence."
    else:
        basis = (
            f"The corpus is too small to confirm a rate of {result.rate:g}: that takes at least "
            f"{result.texts_needed:,} texts. The threshold below is an extrapolation."
        )
    console.print(
        f"{basis} Put it at the top of the key config:\n\n  threshold = {result.recommended_threshold:g}"
    )


def register(app: typer.Typer) -> None:
    app.command()(calibrate)
