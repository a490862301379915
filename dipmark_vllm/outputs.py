"""The files that commands write. One replaces only an earlier output of its own kind."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO, Literal

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.files import replacing

Kind = Literal["report", "plot", "capacity run", "load test"]

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_PLOT_MAKER = "dipmark-vllm plot"
_ENDS_BYTES = 4096  # of a file, in which its signature lies

_SIGNATURES: dict[Kind, re.Pattern[bytes]] = {
    "report": re.compile(rb"(?s)\A<!doctype html>(?>.*?default-src 'none').*<title>Watermark report</title>"),
    "plot": re.compile(rb"(?s)\A(\x89PNG|<\?xml|%PDF).*" + _PLOT_MAKER.encode()),
    "capacity run": re.compile(rb'\A\{"format":1,"model":'),
    "load test": re.compile(rb'\A\{\s+"url": .*+\s+"model": .*+\s+"policy": '),
}


def kind_of(path: Path) -> Kind | None:
    """Which of our outputs the file is, if any."""
    try:
        with path.open("rb") as file:
            ends = file.read(_ENDS_BYTES)
            if ends.startswith(b"%PDF"):  # it names its maker last
                file.seek(max(path.stat().st_size - 16 * _ENDS_BYTES, 0))
                ends += file.read()
    except OSError:
        return None
    return next((kind for kind, signature in _SIGNATURES.items() if signature.match(ends)), None)


def check_output(path: Path | None, kind: Kind) -> None:
    """Refuse, before a long run starts, whatever would lose its result or another file."""
    if path is None:
        return
    if kind == "plot" and path.suffix.lower() not in PLOT_SUFFIXES:
        raise DipmarkError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}.")
    if kind == "plot" and not find_spec("matplotlib"):
        raise DipmarkError("--plot needs Matplotlib: install dipmark-vllm with the extra `plots`.")
    if _is_stream(path):
        return
    if path.is_file() and path.stat().st_size and kind_of(path) != kind:
        raise DipmarkError(
            f"Writing {path} would overwrite a file that is not an earlier {kind}. Name another."
        )
    is_writable = os.access(Path(os.path.realpath(path)).parent, os.W_OK) and not _is_protected(path)
    if path.is_dir() or not is_writable:
        raise DipmarkError(
            f"Cannot write {path}: it is a folder or read-only, or its folder is, or is missing."
        )


@contextmanager
def writing(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """The earlier output stays until the block has ended well."""
    check_output(path, kind)
    mode = path.stat().st_mode & 0o777 if path.is_file() else 0o666
    try:
        with path.open("wb") if _is_stream(path) else replacing(path, mode, str(os.getpid())) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DipmarkError(f"Cannot write {path}: {error.strerror}") from None


def save_plot(figure: Any, path: Path) -> None:
    suffix = path.suffix.lower()
    metadata = {"Software" if suffix == ".png" else "Creator": _PLOT_MAKER}
    with writing(path, "plot") as file:
        figure.savefig(file, format=suffix[1:], dpi=120, metadata=metadata)


def _is_stream(path: Path) -> bool:
    """A pipe or a device, such as /dev/stdout, which holds nothing to lose."""
    return path.is_fifo() or path.is_char_device()


def _is_protected(path: Path) -> bool:
    return path.exists() and not os.access(path, os.W_OK)
