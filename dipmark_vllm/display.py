"""Showing text that came from a file or a server."""

import re

# Control characters, bidirectional overrides and lone surrogates.
_UNPRINTABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """`text` without anything that a terminal would act on."""
    return _UNPRINTABLE.sub("\ufffd", str(text))


def counted(number: int, noun: str) -> str:
    """As in "1 page" and "1,200 pages"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
