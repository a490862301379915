"""Files inside files: the limits on them, and a zip archive's members."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BytesIO
from typing import NamedTuple
from zipfile import ZipFile, ZipInfo

from dipmark_vllm.detect.cleaning import composed
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.folders import is_junk
from dipmark_vllm.reading.kinds import Kind
from dipmark_vllm.reading.record import DAMAGED, MAX_FILE_BYTES, TOO_LARGE

MAX_DEPTH = 4  # of archives and e-mails inside one another
MAX_MEMBERS = 10_000
MAX_UNPACKED_BYTES = 1 << 30

_DOCUMENT_PARTS = {"[Content_Types].xml", "mimetype"}
_APPLE_PARTS = {"Index/Document.iwa", "Index.zip"}


class Member(NamedTuple):
    name: str
    data: bytes | DipmarkError
    kind: Kind | None = None  # where the container says
    encoding: str | None = None  # likewise


@dataclass
class Allowance:
    """What one file may unpack to, over all its levels."""

    members: int = MAX_MEMBERS
    bytes: int = MAX_UNPACKED_BYTES

    def spend(self, size: int) -> None:
        self.members -= 1
        self.bytes -= size
        if self.members < 0 or self.bytes < 0:
            raise DipmarkError(
                f"it unpacks to more than the limit of {MAX_MEMBERS:,} files or "
                f"{MAX_UNPACKED_BYTES >> 30} GiB, "
                "so the rest was not read; split it"
            )


@dataclass(frozen=True)
class Nesting:
    depth: int = 0
    allowance: Allowance = field(default_factory=Allowance)


def open_zip(data: bytes) -> ZipFile:
    try:
        archive = _with_readable_names(data)
    except Exception:  # a damaged file can raise anything
        raise DipmarkError(DAMAGED) from None
    if _APPLE_PARTS & set(archive.namelist()):
        raise DipmarkError(
            "it is a Pages, Keynote or Numbers file, which is not read; export it as .docx or PDF"
        )
    return archive


def _with_readable_names(data: bytes) -> ZipFile:
    """Linux and macOS write UTF-8 without saying so. Names in a Windows code page are seldom valid UTF-8."""
    try:
        return ZipFile(BytesIO(data), metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return ZipFile(BytesIO(data), metadata_encoding="cp850")


def is_document(archive: ZipFile) -> bool:
    """Office files are zip archives too."""
    return bool(_DOCUMENT_PARTS & set(archive.namelist()))


def zip_members(archive: ZipFile, allowance: Allowance) -> Iterator[Member]:
    """In order of name, as in a folder."""
    names = set(archive.namelist())
    for entry in sorted(archive.infolist(), key=lambda entry: entry.filename):
        above, git, _ = f"/{entry.filename}".partition("/.git/")
        is_in_a_repository = bool(git) and f"{above}{git}HEAD"[1:] in names
        if (entry.is_dir() and not entry.file_size) or is_in_a_repository:
            continue
        is_too_large = entry.file_size > MAX_FILE_BYTES
        allowance.spend(0 if is_too_large else entry.file_size)
        data = DipmarkError(TOO_LARGE) if is_too_large else _unpacked(archive, entry)
        if not is_junk(entry.filename, data if isinstance(data, bytes) else b""):
            yield Member(composed(entry.filename), data)


def _unpacked(archive: ZipFile, entry: ZipInfo) -> bytes | DipmarkError:
    if entry.flag_bits & 1:
        return DipmarkError("it is encrypted; unpack it with its password first")
    try:
        with archive.open(entry) as file:
            return file.read(entry.file_size + 1)  # bounded, even where the entry lies about its size
    except NotImplementedError:
        return DipmarkError("it is packed in a way that is not read; unpack the archive first")
    except Exception:  # a damaged file can raise anything
        return DipmarkError(DAMAGED)
