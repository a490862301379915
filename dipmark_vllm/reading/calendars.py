"""The prose in a meeting invitation, which iCalendar folds into short lines and escapes."""

import re

from dipmark_vllm.reading.losses import without_tags

_FOLD = re.compile(r"\r?\n[ \t]")
_PROPERTY = re.compile(r'^((?:[^":\n]++|"[^"\n]*+")++):([^\r\n]*)', re.MULTILINE)
_ESCAPE = re.compile(r"\\([nN,;\\])")


def calendar_text(source: str) -> str:
    """Every value that has words. Dates, ids and addresses have no spaces, and are ASCII."""
    values = []
    for name, escaped in _PROPERTY.findall(_FOLD.sub("", source)):
        value = _ESCAPE.sub(lambda match: "\n" if match[1] in "nN" else match[1], escaped)
        if " " in value or not value.isascii() or name.startswith("SUMMARY"):
            values.append(without_tags(value) if "text/html" in name else value)
    return "\n\n".join(dict.fromkeys(values))
