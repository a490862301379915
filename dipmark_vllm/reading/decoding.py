"""Checks on text that was decoded from bytes."""

import re

from dipmark_vllm.errors import DipmarkError

OTHER_ENCODING = (
    "its letters are saved in an older way that cannot be told for sure; save it again as UTF-8 or as .docx "
    "(in a terminal: name its encoding, as in --encoding cp1252)"
)

_UNDECODED = re.compile("[\udc80-\udcff]")
_SECRET = re.compile(
    r"""\bsecret["']?\s*=\s*["'][0-9a-fA-F]{32}["']|-----BEGIN PRIVATE KEY-----\s+MC4CAQAwBQYDK2Vw"""
)
_BARE_SECRET = re.compile(r"\A\s*[0-9a-fA-F]{32}\s*\Z")


def decoded(text: str) -> str:
    """`text`, which was decoded with "surrogateescape" so that a bad byte spoils only its own record."""
    if "\0" in text:
        raise DipmarkError(
            "it is a binary file of a kind that is not read; save its text as .docx, PDF or .txt"
        )
    if not text.isascii() and _UNDECODED.search(text):
        raise DipmarkError(OTHER_ENCODING)
    return text


def refuse_secrets(text: str) -> None:
    """A report shows its texts and a verifier is sent them, so no key's file may pass for one."""
    if _BARE_SECRET.fullmatch(text) or (("secret" in text or "PRIVATE KEY" in text) and _SECRET.search(text)):
        raise DipmarkError("it looks like a key config or a key's secret, so it was not read")
