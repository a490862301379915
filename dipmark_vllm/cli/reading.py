"""What `detect` and `calibrate` share: how they find and read their input, and show progress."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Annotated, Literal, TypeVar

import typer

from dipmark_vllm.errors import ConfigError, DipmarkError

T = TypeVar("T")

_PANEL = "Input"
FormatOption = Annotated[
    Literal["auto", "text", "jsonl", "json", "csv", "docx", "pdf", "html"],
    typer.Option(
        "--format",
        metavar="FORMAT",
        help="text, jsonl, json, csv, docx, pdf or html.",
        rich_help_panel=_PANEL,
    ),
]
TextFieldOption = Annotated[
    str,
    typer.Option(metavar="NAME", help="The JSON field or CSV column with the text.", rich_help_panel=_PANEL),
]
IdFieldOption = Annotated[
    str,
    typer.Option(
        metavar="NAME", help="The field or column to carry through as `id`.", rich_help_panel=_PANEL
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", show_default="UTF-8 or UTF-16", help="Of text files.", rich_help_panel=_PANEL
    ),
]

# Control characters, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def key_files(config: Path | None) -> list[Path]:
    """The key config, if one is named, and the files that go with it."""
    from dipmark_vllm.keys.config import KeyConfig, config_path
    from dipmark_vllm.reading.records import list_files

    files = []
    with suppress(ConfigError):
        path = config_path(config)
        files += [path, Path(f"{path}.lock")]
        loaded = KeyConfig.load(path)
        names = [name for key in loaded.keys.values() for name in (key.secret_file, key.tokenizer) if name]
        files += list_files(loaded.folder / name for name in names)
    return files


def input_files(paths: list[Path], config: Path | None) -> list[Path]:
    """The files under `paths`. A key's own files are not swept up, as a report would show them."""
    from dipmark_vllm.reading.records import list_files

    private = [Path("dipmark.toml")]
    if any(path.is_dir() for path in paths):
        private += key_files(config)
    if files := list(list_files(paths, {path.resolve() for path in private})):
        return files
    raise DipmarkError(f"There are no files in {printable(', '.join(map(str, paths)))}.")


def printable(text: object) -> str:
    """Without anything that a terminal would act on."""
    return _UNPRINTABLE.sub("\ufffd", str(text))


def with_progress(items: Iterable[T], doing: str, in_place: bool) -> Iterator[T]:
    """Counts on standard error once a job has run for a while: `in_place` on a terminal, or else in lines."""
    in_place = in_place and sys.stderr.isatty()
    interval = 0.5 if in_place else 10.0
    start = shown = monotonic()
    for count, item in enumerate(items, 1):
        yield item
        if (now := monotonic()) - shown > interval and count > 1:
            shown = now
            line = f"{doing}: {count:,} in {now - start:,.0f} s"
            print(line + "\033[K" * in_place, end="\r" if in_place else "\n", file=sys.stderr)
    if in_place and shown > start:
        print("\033[K", end="", file=sys.stderr)
