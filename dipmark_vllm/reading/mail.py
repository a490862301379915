"""An e-mail's MIME parts, and the e-mails in a mailbox. Every part that can hold prose is handed on."""

import codecs
import email.policy
import mailbox
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from email.utils import parseaddr
from functools import lru_cache
from io import BytesIO
from typing import Any, NamedTuple

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.containers import Allowance, Member
from dipmark_vllm.reading.kinds import is_mailbox
from dipmark_vllm.reading.losses import without_tags

_LONGEST_HEADER = 2000  # characters; Python parses one in quadratic time
_LARGE_PICTURE_BYTES = 15_000  # a logo is smaller
_PICTURES = "The e-mail has pictures, and any text in them was not read."
_BODY_TYPES = ("text/plain", "text/html")
_PAGE_RESOURCES = ("image/", "font/", "text/css", "application/font", "application/x-font")
_SIGNATURE_TYPES = (
    "application/pgp-signature",
    "application/pkcs7-signature",
    "application/x-pkcs7-signature",
)
_LINK = re.compile(r"\b(?:https?://|mailto:|cid:)\S+")  # plain text spells out what a page only links to
_FLOWED_LINE = re.compile(r"\A(>*) ?(.*)", re.DOTALL)


class Body(NamedTuple):
    text: str
    is_html: bool


@dataclass
class Mail:
    fields: dict[str, str]  # the headers to group it by
    bodies: list[Body] = field(default_factory=list)  # what its reader is shown, in order
    attachments: list[Member] = field(default_factory=list)
    unshown: list[str] = field(default_factory=list)  # other forms of the body, and text between the parts
    warnings: list[str] = field(default_factory=list)


def parse_mail(data: bytes, allowance: Allowance) -> Mail:
    try:
        message = email.message_from_bytes(data, policy=email.policy.default.clone(header_factory=_header))
        mail = Mail(_fields(message))
        _gather(message, mail)
    except DipmarkError:
        raise
    except Exception:  # a damaged file can raise anything
        raise DipmarkError("it is a damaged e-mail; save it again, or paste its text") from None
    for member in mail.attachments:
        allowance.spend(len(member.data) if isinstance(member.data, bytes) else 0)
    return mail


def mailbox_members(data: bytes, allowance: Allowance) -> Iterator[Member]:
    box = _Mailbox(data)
    messages: list[list[bytes]] = []
    for key in box.iterkeys():
        stretch = box.get_bytes(key, from_=True)
        # Some programs do not escape a body's line that begins with "From ".
        if messages and not is_mailbox(stretch[:_LONGEST_HEADER].decode(errors="replace")):
            messages[-1].append(stretch)
        else:
            messages.append([stretch.partition(b"\n")[2]])
    for number, stretches in enumerate(messages, 1):
        message = b"\n".join(stretches).replace(b"\n>From ", b"\nFrom ")
        allowance.spend(len(message))
        yield Member(f"message {number}", message, "email")


class _Mailbox(mailbox.mbox):
    """Python's reader wants a path, but an upload never touches the disk."""

    def __init__(self, data: bytes) -> None:
        super().__init__(os.devnull, create=False)
        self.close()
        self._file = BytesIO(data)


@lru_cache(16)  # a message asks for the same header many times
def _header(name: str, value: str) -> Any:
    """A long header is cut, unless it says how the text is to be read."""
    if len(value) > _LONGEST_HEADER and name.lower().startswith("content-"):
        raise DipmarkError(f"a Content header is longer than {_LONGEST_HEADER:,} characters")
    return email.policy.default.header_factory(name, value[:_LONGEST_HEADER])


def _fields(message: Any) -> dict[str, str]:
    fields = {name: str(message.get(name, "")) for name in ("from", "to", "subject")}
    # One person's programs put different names around one address.
    _, address = parseaddr(fields["from"])
    if "@" in address:
        fields["from"] = address.lower()
    thread = f"{message.get('References', '')} {message.get('Message-ID', '')}".split()
    return fields | {"thread": thread[0] if thread else fields["subject"]}


def _gather(part: Any, mail: Mail, is_shown: bool = True) -> None:
    content_type = part.get_content_type()
    if content_type in ("message/rfc822", "message/global"):
        name = part.get_filename() or "attached.eml"
        mail.attachments.append(Member(name, part.get_payload(0).as_bytes(), "email"))
    elif part.is_multipart():
        _gather_inside(part, mail, is_shown)
    elif _is_body(part):
        body = Body(_text_of(part), content_type == "text/html")
        if not is_shown:
            mail.unshown.append(without_tags(body.text) if body.is_html else _LINK.sub("", body.text))
        elif body.text.strip():
            mail.bodies.append(body)
    elif content_type not in _SIGNATURE_TYPES:
        name = part.get_filename() or content_type.replace("/", ".")
        mail.attachments.append(Member(name, part.get_payload(decode=True) or b"", encoding=_charset(part)))


def _gather_inside(whole: Any, mail: Mail, is_shown: bool) -> None:
    parts = whole.get_payload()
    subtype = whole.get_content_subtype()
    mail.unshown += filter(None, [whole.preamble, whole.epilogue])
    # The last alternative is the richest, which still has its formatting.
    richest = next((part for part in reversed(parts) if _has_text(part)), None)
    for part in parts:
        if subtype != "related" or not _is_page_resource(part):
            _gather(part, mail, is_shown and (subtype != "alternative" or part is richest))
        elif part.get_content_maintype() == "image" and len(part.get_payload()) >= _LARGE_PICTURE_BYTES:
            mail.warnings = [_PICTURES]


def _has_text(part: Any) -> bool:
    return part.get_content_maintype() == "multipart" or (_is_body(part) and bool(part.get_payload().strip()))


def _is_body(part: Any) -> bool:
    return part.get_content_type() in _BODY_TYPES and not part.get_filename() and not part.is_attachment()


def _is_page_resource(part: Any) -> bool:
    return part.get_content_type().startswith(_PAGE_RESOURCES) and not part.is_attachment()


def _charset(part: Any) -> str | None:
    """None for one that says nothing: ASCII, which is often UTF-8 in truth, or a name like "unknown-8bit"."""
    try:
        name = codecs.lookup(part.get_content_charset("ascii")).name
    except LookupError:
        return None
    return None if name in ("ascii", "utf-8") else name


def _text_of(part: Any) -> str:
    text = part.get_payload(decode=True).decode(_charset(part) or "utf-8", "replace").replace("\r\n", "\n")
    if str(part.get_param("format", "")).lower() != "flowed":
        return text
    return _unflowed(text, deletes_space=str(part.get_param("delsp", "")).lower() == "yes")


def _unflowed(text: str, deletes_space: bool) -> str:
    """In format=flowed, a line that ends in a space goes on in the next, if that is quoted as deeply."""
    pieces = []
    open_marks = None
    for line in text.split("\n"):
        marks, words = _FLOWED_LINE.findall(line)[0]
        if marks != open_marks:
            pieces.append(f"\n{marks} " if marks else "\n")
        goes_on = words.endswith(" ") and words != "-- "
        pieces.append(words[:-1] if goes_on and deletes_space else words)
        open_marks = marks if goes_on else None
    return "".join(pieces)[1:]
