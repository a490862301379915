"""Microsoft's compound files: .doc, .xls and .ppt, and the objects that are embedded in documents."""

import struct
from io import BytesIO

from olefile import OleFileIO

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.sources import COMPOUND_SIGNATURE, LOCKED, UNREAD_OBJECT, Source, word97

_WHOLE_FILES = ("Package", "CONTENTS", "package_stream")  # streams that hold a file as it would be on disk
_DOCUMENTS = ("WordDocument", "Workbook", "PowerPoint Document")
_UNSEPARATED = (
    "Comments and deleted or hidden text could not be told from the author's own text in this old format, so "
    "this verdict may include them. Save the file as .docx, .pptx or .xlsx, and check that."
)


def compound_source(data: bytes) -> Source:
    copy = BytesIO(data)
    file = OleFileIO(copy)
    if file.exists("EncryptedPackage"):
        raise DipmarkError(LOCKED)
    if file.exists("__properties_version1.0"):
        raise DipmarkError(
            "it is an Outlook message (.msg), which is not read; save it as .eml or PDF, and check its "
            "attachments by themselves"
        )
    source = Source(data)
    for name in dict.fromkeys(path[1] for path in file.listdir() if path[0] == "ObjectPool" and path[2:]):
        _take_stream(file, ["ObjectPool", name], f"object{name}", source)
    if not file.exists("WordDocument"):
        source.warnings.append(_UNSEPARATED)
        return source
    if word97.is_locked(file):
        raise DipmarkError(LOCKED)
    try:
        word97.take_parts(file, source)
    except (ValueError, LookupError, OSError, struct.error):
        source.warnings.append(_UNSEPARATED)
    source.body = copy.getvalue()
    return source


def take_object(name: str, data: bytes, source: Source) -> None:
    """An embedded file may be wrapped in a compound file."""
    if not (data.startswith(COMPOUND_SIGNATURE) or name.endswith(".bin")):
        source.embedded.append((name, data))
        return
    try:
        file = OleFileIO(BytesIO(data))
        if any(map(file.exists, _DOCUMENTS)):
            source.embedded.append((name, data))
        else:
            _take_stream(file, [], name, source)
    except (ValueError, OSError, struct.error):
        source.warnings.append(UNREAD_OBJECT)


def _take_stream(file: OleFileIO, folder: list[str], name: str, source: Source) -> None:
    for stream in _WHOLE_FILES:
        if file.exists([*folder, stream]):
            source.embedded.append((name, file.openstream([*folder, stream]).read()))
            return
    source.warnings.append(UNREAD_OBJECT)
