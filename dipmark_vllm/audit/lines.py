"""Reading audit logs of any release, plain or compressed. Damage costs only the lines that it touches."""

import codecs
import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple, NotRequired, Self

from pydantic import AwareDatetime, ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from dipmark_vllm.audit.log import Traffic
from dipmark_vllm.display import counted
from dipmark_vllm.errors import DipmarkError

_GZIP_START = b"\x1f\x8b"
_LONGEST_LINE = 1 << 24  # the fingerprints of several million tokens
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)


@with_config(ConfigDict(val_json_bytes="base64"))
class Line(TypedDict):
    """An `AuditRecord`, as it is read back."""

    time: AwareDatetime
    request_id: NotRequired[str | None]
    choice: NotRequired[int]
    tenant: str | None
    model: NotRequired[str]
    outcome: str
    reason: NotRequired[str]
    key_id: NotRequired[str | None]
    tokens: Annotated[int, Field(ge=0)]
    log10_p: NotRequired[float | None]
    detected: bool
    traffic: NotRequired[Traffic]
    fingerprints: NotRequired[bytes | None]


def traffic_of(line: Line) -> Traffic:
    """Release 0.2.0 wrote no such field, and gave only its own detector's requests this reason."""
    return line.get("traffic") or ("server" if line.get("reason") == "detector" else "client")


class Period(NamedTuple):
    start: datetime = _EARLIEST
    end: datetime = _LATEST  # the first moment outside it

    @classmethod
    def between(cls, since: str | None, until: str | None) -> Self:
        """A day counts whole, at either end."""
        start = _EARLIEST if since is None else _moment(since, "--since", timedelta(0))
        end = _LATEST if until is None else _moment(until, "--until", timedelta(days=1))
        if start >= end:
            raise DipmarkError("--since must come before --until.")
        return cls(start, end)


ALWAYS = Period()


class Logs:
    def __init__(self, paths: Iterable[Path], period: Period = ALWAYS) -> None:
        self._paths = list({os.path.realpath(path): path for path in paths}.values())
        self._period = period
        self._damaged_files: list[str] = []
        self._bad_lines = 0
        self._first_bad_line = ""

    def __iter__(self) -> Iterator[Line]:
        parse = TypeAdapter(Line).validator.validate_json
        start, end = self._period
        for path in self._paths:
            for number, text in enumerate(self._texts(path), 1):
                try:
                    line = parse(text.removeprefix(codecs.BOM_UTF8))
                except ValidationError:
                    if not text.isspace():
                        self._bad_lines += 1
                        self._first_bad_line = self._first_bad_line or f"{path}, line {number}"
                    continue
                if start <= line["time"] < end:
                    yield line

    def problems(self) -> list[str]:
        """What has been left out so far."""
        skipped = f"skipped {counted(self._bad_lines, 'line')} that held no record"
        bad_lines = [f"{skipped}; the first is {self._first_bad_line}"] if self._bad_lines else []
        return [*self._damaged_files, *bad_lines]

    def _texts(self, path: Path) -> Iterator[bytes]:
        try:
            with path.open("rb") as stored:
                is_compressed = stored.peek().startswith(_GZIP_START)
                with gzip.open(stored) if is_compressed else nullcontext(stored) as file:
                    yield from iter(partial(file.readline, _LONGEST_LINE), b"")
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            self._damaged_files.append(f"{path} is damaged, and was read only as far as the damage: {error}")
        except OSError as error:
            raise DipmarkError(f"Cannot read {path}: {error.strerror}") from None


def _moment(text: str, option: str, into_the_day: timedelta) -> datetime:
    try:
        try:
            return datetime.combine(date.fromisoformat(text), time(), UTC) + into_the_day
        except ValueError:
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise DipmarkError(
            f"{option} takes a day or a time, such as 2027-01-04 or 2027-01-04T09:30, and not {text!r:.40}."
        ) from None
