"""Records of the files that must be read whole: documents, web pages, archives and e-mails."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import chain

from dipmark_vllm.detect.cleaning import composed
from dipmark_vllm.detect.texts import Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading import containers, losses, sandbox
from dipmark_vllm.reading.containers import MAX_DEPTH, Member, Nesting
from dipmark_vllm.reading.decoding import OTHER_ENCODING, refuse_secrets
from dipmark_vllm.reading.extracted import Extracted
from dipmark_vllm.reading.garbling import garbling
from dipmark_vllm.reading.kinds import Kind
from dipmark_vllm.reading.mail import Mail, mailbox_members, parse_mail
from dipmark_vllm.reading.parts import joined, part_records
from dipmark_vllm.reading.quotations import with_quotations
from dipmark_vllm.reading.record import FieldNames, Record
from dipmark_vllm.reading.tables import Header

_DECLARED_CHARSET = re.compile(
    rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)=["']?([\w-]+)""", re.IGNORECASE
)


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
        allowance = self._nesting.allowance
        if kind == "email":
            return self._mail_records(data)
        if kind == "mailbox":
            return self._member_records(mailbox_members(data, allowance))
        if kind == "zip" and not containers.is_document(archive := containers.open_zip(data)):
            return self._member_records(containers.zip_members(archive, allowance))
        return self._document_records(
            _page(_page_text(data, encoding)) if kind == "html" else sandbox.extract(data)
        )

    def _member_records(self, members: Iterable[Member]) -> Iterator[Record]:
        deeper = Nesting(self._nesting.depth + 1, self._nesting.allowance)
        for name, data, kind, encoding in members:
            if deeper.depth > MAX_DEPTH:
                raise DipmarkError(
                    f"it lies deeper than the limit of {MAX_DEPTH} archives or e-mails; unpack it"
                )
            source = f"{self._source}/{name}"
            if isinstance(data, DipmarkError):
                yield Record(source, data)
                continue
            digest = hashlib.sha256(data).hexdigest()
            for record in self._read_stream(BytesIO(data), source, kind, deeper, encoding):
                record.digests = (digest, *record.digests)
                yield record

    def _mail_records(self, data: bytes) -> Iterator[Record]:
        mail = parse_mail(data, self._nesting.allowance)
        for record in chain(self._body_records(mail), self._member_records(mail.attachments)):
            record.fields = {**mail.fields, **record.fields}
            yield record

    def _body_records(self, mail: Mail) -> Iterator[Record]:
        bodies: list[Extracted] = []
        for text, is_html in mail.bodies:
            try:
                body = _page(text) if is_html else Extracted(text, [], list(garbling(text)), [])
                refuse_secrets(body.text)
                bodies.append(body)
            except DipmarkError as error:
                yield Record(self._source, error)

        pieces = [piece for body in bodies for piece in body.pieces]
        read = [*(body.text for body in bodies), *(str(document.content) for _, document in pieces)]
        missed = losses.missed("\n".join(mail.unshown), read)
        refuse_secrets("\n".join(str(document.content) for _, document in missed))
        if own := [_own_text(body) for body in bodies if body.text.strip()]:
            document = joined(own)
            document.warnings = [*document.warnings, *mail.warnings, *([losses.UNPLACED] if missed else [])]
            yield from with_quotations(Record(self._source, document), [*pieces, *missed], is_mail=True)
            return
        if pieces or missed or mail.warnings:
            yield Record(self._source, _no_text(mail.warnings))
        yield from part_records(Record(self._source, Document("")), [*pieces, *missed])

    def _document_records(self, extracted: Extracted) -> Iterator[Record]:
        for text in (extracted.text, *(document.content for _, document in extracted.pieces)):
            refuse_secrets(str(text))
        headers = [Header.find(rows, self._names) for rows in extracted.sheets]
        record = Record(self._source, _own_text(extracted))
        if any(headers):
            yield from self._sheet_records(extracted, headers)
        else:
            yield record if extracted.text.strip() else Record(self._source, _no_text(extracted.warnings))
        yield from part_records(record, extracted.pieces)
        for _, data in extracted.embedded:
            self._nesting.allowance.spend(len(data))
        yield from self._member_records(Member(name, data) for name, data in extracted.embedded)

    def _sheet_records(self, extracted: Extracted, headers: list[Header | None]) -> Iterator[Record]:
        """A sheet that has the text column gives a record a row, and any other sheet is one text."""
        for number, (rows, header) in enumerate(zip(extracted.sheets, headers, strict=True), 1):
            source = self._source if len(headers) == 1 else f"{self._source}/sheet {number}"
            records: Iterable[Record]
            if header is None:
                records = [Record(source, Document("\n".join(" | ".join(filter(None, row)) for row in rows)))]
            else:
                below = enumerate(rows[header.place + 1 :], header.place + 2)
                records = (record for line, row in below for record in header.records(row, source, line))
            for record in records:
                if isinstance(record.text, Document):
                    record.text.warnings = extracted.warnings
                yield record


def _own_text(extracted: Extracted) -> Document:
    return Document(extracted.text, None, extracted.formatting, extracted.warnings)


def _no_text(warnings: Iterable[str]) -> DipmarkError:
    return DipmarkError(" ".join(["it holds no text.", *warnings]).rstrip("."))


def _page(page: str) -> Extracted:
    # The document library drops all formatting from a page that has a decomposed accent.
    return sandbox.extract(composed(page).encode(errors="replace"), is_html=True)


def _page_text(page: bytes, encoding: str) -> str:
    """A page that is not valid in `encoding` is read in the one that it declares."""
    try:
        return page.decode(encoding)
    except UnicodeDecodeError:
        if declared := _DECLARED_CHARSET.search(page[:4096]):
            return page.decode(declared[1].decode())
        raise DipmarkError(OTHER_ENCODING) from None
