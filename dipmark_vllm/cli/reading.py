"""What `detect` and `calibrate` share: their input options, and how they find their files."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from dipmark_vllm.display import printable
from dipmark_vllm.errors import ConfigError, DipmarkError

FormatOption = Annotated[
    Literal["auto", "text", "jsonl", "json", "csv", "docx", "pdf", "html"],
    typer.Option("--format", metavar="FORMAT", help="text, jsonl, json, csv, docx, pdf or html."),
]
TextFieldOption = Annotated[
    str,
    typer.Option(metavar="NAME", help="The JSON field or the column with the text."),
]
IdFieldOption = Annotated[
    str,
    typer.Option(metavar="NAME", help="The field or column to carry through as `id`."),
]
PromptFieldOption = Annotated[
    str, typer.Option(metavar="NAME", help="The field or column with the question.")
]
EncodingOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", show_default="UTF-8 or UTF-16", help="Of text files."),
]

Identity = tuple[int, int]  # a file's device and inode, which its links share


def input_files(paths: list[Path], config: Path | None) -> list[Path]:
    """`paths`, with each folder replaced by its files, but for a key's own and our own outputs."""
    own_output = _identities([1, 2])
    files: list[Path] = []
    for path in paths:
        if str(path) != "-" and path.is_dir():
            files += _swept(path, own_output | _identities(_key_files(config)))
        elif path.is_file() and _identities([path]) & own_output:
            _say_skipped(path, "it is this command's own output")
        else:
            files.append(path)
    if not files:
        raise DipmarkError(f"There are no files in {printable(', '.join(map(str, paths)))}.")
    return files


def _swept(folder: Path, private: set[Identity]) -> Iterator[Path]:
    from dipmark_vllm.outputs import kind_of
    from dipmark_vllm.reading.folders import files_under

    for path in files_under(folder):
        if _identities([path]) & private:
            continue
        if kind := kind_of(path):
            _say_skipped(path, f"it is an earlier {kind}")
        else:
            yield path


def _say_skipped(path: Path, cause: str) -> None:
    print(printable(f"dipmark: skipped {path}: {cause}"), file=sys.stderr)


def _key_files(config: Path | None) -> list[Path]:
    from dipmark_vllm.keys.config import KeyConfig, config_path
    from dipmark_vllm.reading.folders import files_under

    files = [Path("dipmark.toml")]
    with suppress(ConfigError):
        path = config_path(config)
        companions = ("", ".lock", ".signing-key", ".signing-key.lock")
        files += [Path(f"{name}{suffix}") for name in (path, path.resolve()) for suffix in companions]
        files += [file for named in KeyConfig.load(path).files() for file in files_under(named)]
    return files


def _identities(files: Iterable[Path | int]) -> set[Identity]:
    identities = set()
    for file in files:
        with suppress(OSError):
            status = os.stat(file)
            identities.add((status.st_dev, status.st_ino))
    return identities
