"""Files inside files: a zip archive's members, and an e-mail's body and attachments."""

import email.policy
from collections.abc import Iterator
from dataclasses import dataclass
from email.message import Message
from functools import lru_cache
from io import BytesIO
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from zipfile import ZipFile, ZipInfo

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.folders import is_hidden
from dipmark_vllm.reading.kinds import Kind
from dipmark_vllm.reading.record import MAX_FILE_BYTES, TOO_LARGE

MAX_DEPTH = 4  # of archives and e-mails inside one another
MAX_MEMBERS = 10_000
MAX_UNPACKED_BYTES = 1 << 30

_LONGEST_HEADER = 2000  # characters; Python parses one in quadratic time
_DOCUMENT_PARTS = {"[Content_Types].xml", "mimetype"}
_APPLE_PARTS = {"Index/Document.iwa", "Index.zip"}
_SIGNATURE_TYPES = (
    "application/pgp-signature",
    "application/pkcs7-signature",
    "application/x-pkcs7-signature",
)


class Member(NamedTuple):
    name: str  # empty for an e-mail's body
    data: bytes | DipmarkError
    kind: Kind | None = None  # where the container says; its data is then UTF-8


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


def open_zip(data: bytes) -> ZipFile:
    try:
        archive = ZipFile(BytesIO(data))
    except Exception as error:  # a damaged file can raise anything
        raise DipmarkError(f"it is damaged: {error}") from None
    if _APPLE_PARTS & set(archive.namelist()):
        raise DipmarkError(
            "it is a Pages, Keynote or Numbers file, which is not read; export it as .docx or PDF"
        )
    return archive


def is_document(archive: ZipFile) -> bool:
    """Office files are zip archives too."""
    return bool(_DOCUMENT_PARTS & set(archive.namelist()))


def zip_members(archive: ZipFile, allowance: Allowance) -> Iterator[Member]:
    for entry in archive.infolist():
        if entry.is_dir() or any(map(is_hidden, PurePosixPath(entry.filename).parts)):
            continue
        is_too_large = entry.file_size > MAX_FILE_BYTES
        allowance.spend(0 if is_too_large else entry.file_size)
        yield Member(entry.filename, DipmarkError(TOO_LARGE) if is_too_large else _unpacked(archive, entry))


def email_members(data: bytes, allowance: Allowance) -> tuple[list[Member], dict[str, Any]]:
    """The parts to check, and the headers to group them by."""
    try:
        message = email.message_from_bytes(data, policy=email.policy.default.clone(header_factory=_header))
        members = list(_parts(message))
        sender, subject = str(message.get("From", "")), str(message.get("Subject", ""))
        thread = [*str(message.get("References", "")).split(), str(message.get("Message-ID", "")) or subject][
            0
        ]
    except Exception as error:  # a damaged file can raise anything
        raise DipmarkError(f"it is a damaged e-mail: {error}") from None
    for member in members:
        allowance.spend(len(member.data) if isinstance(member.data, bytes) else 0)
    return members, {"from": sender, "subject": subject, "thread": thread}


@lru_cache(16)  # a message asks for the same header many times
def _header(name: str, value: str) -> Any:
    """A long header is cut, unless it says how the text is to be read."""
    if len(value) > _LONGEST_HEADER and name.lower().startswith("content-"):
        raise DipmarkError(f"a Content header is longer than {_LONGEST_HEADER:,} characters")
    return email.policy.default.header_factory(name, value[:_LONGEST_HEADER])


def _unpacked(archive: ZipFile, entry: ZipInfo) -> bytes | DipmarkError:
    if entry.flag_bits & 1:
        return DipmarkError("it is encrypted; unpack it with its password first")
    try:
        with archive.open(entry) as file:
            return file.read(entry.file_size + 1)  # bounded, even where the entry lies about its size
    except Exception as error:  # a damaged file can raise anything
        return DipmarkError(f"it is damaged: {error}")


def _parts(part: Any) -> Iterator[Member]:
    content_type = part.get_content_type()
    if content_type == "message/rfc822":
        yield Member(part.get_filename() or "attached.eml", part.get_payload(0).as_bytes())
    elif part.is_multipart():
        for inner in _wanted(content_type, part.get_payload()):
            yield from _parts(inner)
    elif content_type in ("text/plain", "text/html") and not part.get_filename():
        text = part.get_content()
        if text.strip():
            yield Member(
                "",
                _unflowed(text, part).encode(errors="replace"),
                "html" if "html" in content_type else "text",
            )
    elif content_type not in _SIGNATURE_TYPES:
        yield Member(
            part.get_filename() or content_type.replace("/", "."), part.get_payload(decode=True) or b""
        )


def _wanted(content_type: str, parts: list[Message]) -> list[Message]:
    if content_type == "multipart/alternative":
        return parts[-1:]  # the richest form, which still has its formatting
    if content_type == "multipart/related":  # a page, with its frames; the rest is styles and pictures
        return [part for part in parts if part is parts[0] or part.get_content_type() == "text/html"]
    return parts


def _unflowed(text: str, part: Message) -> str:
    """In format=flowed, a line that ends in a space goes on in the next."""
    if str(part.get_param("format", "")).lower() != "flowed" or "\n>" in text:
        return text
    joint = "" if str(part.get_param("delsp", "")).lower() == "yes" else " "
    return text.replace("\r\n", "\n").replace(" \n", joint)
