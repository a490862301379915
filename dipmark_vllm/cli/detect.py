"""`dipmark detect`: check texts for the mark."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dipmark_vllm.cli.options import ConfigOption, NoModelOption, WithModelOption, model_choice
from dipmark_vllm.cli.progress import with_progress
from dipmark_vllm.cli.reading import (
    EncodingOption,
    FormatOption,
    IdFieldOption,
    PromptFieldOption,
    TextFieldOption,
    input_files,
)
from dipmark_vllm.errors import DipmarkError

if TYPE_CHECKING:
    from dipmark_vllm.detect import Exclusion
    from dipmark_vllm.detect.result import Detail
    from dipmark_vllm.reading.record import Record


def detect(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", readable=False, hidden=True),
    ] = None,
    config: ConfigOption = None,
    server: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Use this verifier instead of a key config. Its API key goes in DIPMARK_API_KEY.",
        ),
    ] = None,
    with_model: WithModelOption = None,
    no_model: NoModelOption = False,
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The question that the text answers, which helps the model."),
    ] = None,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", show_default="all", help="Try only this key. May be repeated."),
    ] = None,
    group_by: Annotated[
        str | None,
        typer.Option(
            metavar="FIELD", help="Give one verdict for all texts with the same value in this field."
        ),
    ] = None,
    exclude: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Ignore any wording that is also in this file, such as a task sheet. May be repeated.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each text.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a report page.")] = None,
    show_tokens: Annotated[
        bool, typer.Option("--show-tokens", help="Colour each token. This discloses bits of the key.")
    ] = False,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="P",
            show_default="the config's, or 1e-4",
            help="Call a text watermarked at or below this p-value.",
        ),
    ] = None,
    passages: Annotated[bool, typer.Option(help="Search long texts for marked passages.")] = True,
    format_: FormatOption = "auto",
    text_field: TextFieldOption = "text",
    id_field: IdFieldOption = "id",
    prompt_field: PromptFieldOption = "prompt",
    encoding: EncodingOption = None,
) -> None:
    """Check texts for the watermark. Exits 0 whatever the verdict, and 2 if any input was bad.

    Each FILE is a file or a folder. With none, or with -, standard input is read.
    """
    from dipmark_vllm.cli.verdicts import Printer, Report
    from dipmark_vllm.detect import Detection, Detector
    from dipmark_vllm.keys.config import KeyConfig
    from dipmark_vllm.outputs import check_output
    from dipmark_vllm.reading.groups import pooled
    from dipmark_vllm.reading.reader import STDIN, Reader
    from dipmark_vllm.reading.record import FieldNames
    from dipmark_vllm.report import choices
    from dipmark_vllm.report.sharing import with_sharing

    if not paths and sys.stdin.isatty():
        raise DipmarkError("Name a file or folder to check, or pipe text in.")
    check_output(html, "report")
    if html and html in [*(paths or []), *(exclude or [])]:
        raise DipmarkError(f"Writing {html} would overwrite one of this run's inputs.")
    files = input_files(paths or [Path(STDIN)], config)
    model = model_choice(with_model, no_model)

    reader = Reader(format_, FieldNames(text_field, id_field, prompt_field), encoding)
    exclusion = _exclusion(input_files(exclude, config), encoding) if exclude else None

    choice_warnings = choices.reading_warnings({"encoding": encoding})
    detect_many: Callable[..., Iterator[Detection]]
    if server is None:
        loaded = KeyConfig.load(config)
        local = Detector.from_config(
            loaded, threshold=threshold, passage_search=passages, model=model, key_ids=key or ()
        )
        if prompt and not local.has_model:
            raise DipmarkError("Only a model reads --prompt. Name one with --with-model.")
        detect_many, key_ids = local.detect_many, [each.id for each in local.keys]
        choice_warnings += choices.key_warnings(len(key_ids), len(loaded.keys))
    else:
        from dipmark_vllm.verifier.client import RemoteDetector

        if config or threshold is not None or not passages or model is not None:
            raise DipmarkError(
                "--server goes with no config, threshold, model or --no-passages: the verifier sets them."
            )
        remote = RemoteDetector(server, key or (), exclusion)
        detect_many, key_ids = remote.detect_many, remote.key_ids() if html else []

    records: Iterable[Record] = chain.from_iterable(map(reader.read, files))
    records = (record.given(prompt, exclusion) for record in records)
    if group_by:
        records = pooled(records, group_by)
    records, sent = tee(records)
    detail: Detail | None = "tokens" if show_tokens else "curve" if html else None
    # Results come first, so that the detector has taken a record before it is paired.
    checked: Iterable[Any] = zip(detect_many((record.text for record in sent), detail), records, strict=True)

    printer = Printer(as_json)
    outputs: list[Printer | Report] = [printer, Report(html, key_ids)] if html else [printer]
    if not sys.stdout.isatty():
        checked = with_progress(checked, "Checked")
    else:
        checked = _with_progress_once_held(checked)
    for record, result in with_sharing((record, result) for result, record in checked):
        if choice_warnings:
            result.warnings = choices.warnings_for(result.verdict, result.warnings, choice_warnings)
        for output in outputs:
            output.add(record, result)
    for output in outputs:
        output.finish()
    if printer.had_errors:
        raise typer.Exit(2)


def _with_progress_once_held(checked: Iterable[Any]) -> Iterator[Any]:
    """From the first marked result on, results are held back to be compared."""
    from dipmark_vllm.report.sharing import RESULTS_HELD

    remaining = iter(checked)
    for result, record in remaining:
        yield result, record
        if result.verdict == "watermarked":
            # A bar would garble the results that are printed beside it, so it ends before any can be.
            yield from with_progress(islice(remaining, RESULTS_HELD - 1), "Checked since the first mark")
            yield from remaining


def _exclusion(files: list[Path], encoding: str | None) -> "Exclusion":
    """Of every text in the files, with their comments and quotations."""
    from dipmark_vllm.detect import Document, Exclusion
    from dipmark_vllm.display import printable
    from dipmark_vllm.reading.reader import Reader

    texts = []
    for record in chain.from_iterable(map(Reader(encoding=encoding).read, files)):
        if not isinstance(record.text, Document):
            raise DipmarkError(f"--exclude {record}: {record.text}")
        if not isinstance(record.text.content, str):
            raise DipmarkError(f"--exclude {record}: it holds token ids; give the text itself")
        for warning in record.text.warnings:
            print(printable(f"dipmark: --exclude {record}: {warning}"), file=sys.stderr)
        texts.append(record.text.content)
    return Exclusion("\n\n".join(texts))


def register(app: typer.Typer) -> None:
    app.command()(detect)
