"""Records of the files that must be read whole: documents, web pages, archives and e-mails."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from io import BytesIO
from typing import Any

from dipmark_vllm.detect.cleaning import composed
from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading import containers, sandbox
from dipmark_vllm.reading.containers import MAX_DEPTH, Allowance, Member
from dipmark_vllm.reading.decoding import refuse_secrets
from dipmark_vllm.reading.kinds import Kind
from dipmark_vllm.reading.record import FieldNames, Record
from dipmark_vllm.reading.tables import Header

_DECLARED_CHARSET = re.compile(
    rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)=["']?([\w-]+)""", re.IGNORECASE
)


@dataclass(frozen=True)
class Nesting:
    depth: int = 0
    allowance: Allowance = field(default_factory=Allowance)


class WholeFile:
    """`read_stream` is the reader's, for the files inside this one."""

    def __init__(
        self,
        read_stream: Callable[..., Iterator[Record]],
        names: FieldNames,
        source: str,
        nesting: Nesting | None,
    ) -> None:
        self._read_stream = read_stream
        self._names = names
        self._source = source
        self._nesting = nesting or Nesting()

    def records(self, data: bytes, kind: Kind, encoding: str) -> Iterable[Record]:
        if not data:
            return ()
        if kind == "email":
            members, headers = containers.email_members(data, self._nesting.allowance)
            return self._member_records(members, headers)
        if kind == "zip" and not containers.is_document(archive := containers.open_zip(data)):
            return self._member_records(containers.zip_members(archive, self._nesting.allowance), {})
        if kind == "html":
            # The document library drops all formatting from a page that has a decomposed accent.
            page = composed(_page_text(data, encoding))
            return self._document_records(sandbox.extract(page.encode(), is_html=True))
        return self._document_records(sandbox.extract(data))

    def _member_records(self, members: Iterable[Member], fields: dict[str, Any]) -> Iterator[Record]:
        if self._nesting.depth >= MAX_DEPTH:
            raise DipmarkError(f"it lies deeper than the limit of {MAX_DEPTH} archives or e-mails; unpack it")
        deeper = Nesting(self._nesting.depth + 1, self._nesting.allowance)
        for name, data, kind in members:
            source = f"{self._source}/{name}" if name else self._source
            if isinstance(data, DipmarkError):
                yield Record(source, data)
                continue
            digests = (hashlib.sha256(data).hexdigest(),) if name else ()
            for record in self._read_stream(BytesIO(data), source, kind, deeper):
                record.digests = (*digests, *record.digests)
                record.fields = {**fields, **record.fields}
                yield record

    def _document_records(self, extracted: sandbox.Extracted) -> Iterator[Record]:
        headers = [Header.find(rows, self._names) for rows in extracted.sheets]
        if any(headers):
            yield from self._sheet_records(extracted, headers)
            return
        if not extracted.text.strip():
            raise DipmarkError(" ".join(["it holds no text.", *extracted.warnings]).rstrip("."))
        refuse_secrets(extracted.text)
        yield Record(self._source, Document(extracted.text, None, extracted.formatting, extracted.warnings))

    def _sheet_records(self, extracted: sandbox.Extracted, headers: list[Header | None]) -> Iterator[Record]:
        """A sheet that has the text column gives a record a row, and any other sheet is one text."""
        for number, (rows, header) in enumerate(zip(extracted.sheets, headers, strict=True), 1):
            source = self._source if len(headers) == 1 else f"{self._source}/sheet {number}"
            records: Iterable[Record | None]
            if header is None:
                records = [Record(source, Document("\n".join(" | ".join(filter(None, row)) for row in rows)))]
            else:
                below = enumerate(rows[header.place + 1 :], header.place + 2)
                records = (header.record(row, source, line) for line, row in below)
            for record in filter(None, records):
                if isinstance(record.text, Document):
                    record.text.warnings = extracted.warnings
                yield record


def _page_text(page: bytes, encoding: str) -> str:
    """A page that is not valid in `encoding` is read in the one that it declares."""
    try:
        return page.decode(encoding)
    except UnicodeDecodeError:
        if declared := _DECLARED_CHARSET.search(page[:4096]):
            return page.decode(declared[1].decode())
        raise DipmarkError(
            "it is not UTF-8 or UTF-16 text; name its encoding, as in --encoding cp1252"
        ) from None
