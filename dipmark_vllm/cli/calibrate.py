"""`dipmark calibrate`: measure false alarms on the user's own human text."""

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dipmark_vllm.cli.options import ConfigOption
from dipmark_vllm.cli.outputs import check_destinations, writing
from dipmark_vllm.cli.reading import (
    EncodingOption,
    FormatOption,
    TextFieldOption,
    input_files,
    printable,
    with_progress,
)

if TYPE_CHECKING:
    from dipmark_vllm.detect.batch import Text
    from dipmark_vllm.detect.calibration import Calibration, Rate


def calibrate(
    corpus: Annotated[
        list[Path],
        typer.Argument(metavar="CORPUS", readable=False, help="Files or folders of human text."),
    ],
    config: ConfigOption = None,
    rate: Annotated[
        float | None,
        typer.Option(
            metavar="P", show_default="the config's threshold", help="The false-alarm rate you want."
        ),
    ] = None,
    fresh_keys: Annotated[
        int, typer.Option(min=2, max=10_000, metavar="N", help="Random keys to pool.")
    ] = 100,
    split: Annotated[
        int | None,
        typer.Option(min=100, metavar="N", help="Cut long texts into pieces of about N characters."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a plot: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    format_: FormatOption = "auto",
    text_field: TextFieldOption = "text",
    encoding: EncodingOption = None,
) -> None:
    """Compare realised with declared false alarms on human text, and recommend a threshold."""
    from dipmark_vllm.detect import Detector, calibration
    from dipmark_vllm.reading.records import Reader

    files = input_files(corpus, config)
    check_destinations(None, plot, config, files)
    detector = Detector.from_config(config)
    reader = Reader(format_, text_field, encoding=encoding)
    left_out = 0

    def texts() -> Iterator["Text"]:
        nonlocal left_out
        for record in chain.from_iterable(map(reader.read, files)):
            content = record.content
            if error := detector.batch([content]).errors.get(0):
                left_out += 1
                print(printable(f"dipmark: {record}: {error}"), file=sys.stderr)
            elif isinstance(content, list):
                yield content
            elif isinstance(content, str) and content.strip():
                yield from calibration.split(content, split or len(content))

    result = calibration.calibrate(detector, with_progress(texts(), "Texts", True), rate, fresh_keys)
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        _print(result)
    if plot:
        with writing(plot):
            calibration.plot(result, plot)
    if left_out:
        raise typer.Exit(2)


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
    console = Console(highlight=False, markup=False)
    console.print(table, "")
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
