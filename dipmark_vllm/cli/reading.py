"""What `detect` and `calibrate` share: their input options, and how they find their files."""

import codecs
import json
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
    typer.Option(
        "--format", metavar="FORMAT", help="Read the input as text, jsonl, json, csv, docx, pdf or html."
    ),
]
TextFieldOption = Annotated[
    str,
    typer.Option(metavar="NAME", help="The JSON field or the column with the text."),
]
IdFieldOption = Annotated[
    str,
    typer.Option(metavar="NAME", help="The field or column to copy into each result as `id`."),
]
PromptFieldOption = Annotated[
    str, typer.Option(metavar="NAME", help="The field or column with the question.")
]
EncodingOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", show_default="UTF-8 or UTF-16", help="The encoding of text files."),
]

_LONGEST_RESULT_BYTES = 1 << 26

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
        if os.path.islink(path) and os.path.isdir(path) and os.access(path, os.R_OK):
            _say_skipped(path, "it is a link to a folder above the one that is checked")
        elif os.path.exists(path) and not (path.is_file() or path.is_dir()):
            _say_skipped(path, "it is a pipe, a socket or a device")
        elif kind := kind_of(path) or (_holds_only_results(path) and "list of results"):
            _say_skipped(path, f"it is an earlier {kind}")
        else:
            yield path


def _holds_only_results(path: Path) -> bool:
    """Whether it is what --json or a report's CSV gave. One more field may hold a user's own text."""
    from dipmark_vllm.detect.result import Detection

    known = {"source", "line", "id", "choice", "turn", "part", "group", "members", "marked_members"}
    known.update(Detection.__slots__)
    has_a_verdict = False
    with suppress(OSError, ValueError, TypeError, RecursionError), path.open("rb") as file:
        start = file.peek()
        if start.startswith(codecs.BOM_UTF8 + b'"name",'):
            from dipmark_vllm.report.summary import CSV_HEADER

            columns = set(start.splitlines()[0].decode("utf-8-sig").replace('"', "").split(","))
            return "log10_p" in columns and columns.issubset(CSV_HEADER)
        if not start.startswith((b'{"source": ', b'{"group": ')):
            return False
        for result in map(json.loads, iter(lambda: file.readline(_LONGEST_RESULT_BYTES), b"")):
            if not known.issuperset(result):
                return False
            has_a_verdict |= "log10_p" in result
        return has_a_verdict
    return False


def _say_skipped(path: Path, cause: str) -> None:
    print(printable(f"dipmark: skipped {path}: {cause}"), file=sys.stderr)


def _key_files(config: Path | None) -> list[Path]:
    from dipmark_vllm.keys.config import KeyConfig, config_path
    from dipmark_vllm.reading.folders import files_under

    files = [Path("dipmark.toml")]
    with suppress(ConfigError):
        path = config_path(config)
        companions = ("", ".lock", ".signing-key", ".signing-key.lock", ".audit-secret", ".audit-secret.lock")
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
