"""Options that can hide a mark. A negative result names them, as its reader may not have chosen them."""

import codecs
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from dipmark_vllm.detect.result import Detection
from dipmark_vllm.reading.record import FieldNames

_OPENING = "The search was narrowed: "


def reading_warnings(reading: Mapping[str, Any]) -> list[str]:
    """`reading` has the options with which files were read, as a signed result does."""
    encoding = reading.get("encoding")
    text_field = reading.get("text_field", FieldNames.text)
    warnings = []
    if encoding and not _is_utf8(encoding):
        warnings.append(
            f"{_OPENING}text was decoded as {encoding!r:.80}, by request. A wrong encoding hides a mark."
        )
    if text_field != FieldNames.text:
        warnings.append(
            f"{_OPENING}of any records, the field {text_field!r:.80} was read, by request. A mark in "
            "another field would be missed."
        )
    return warnings


def key_warnings(tried: int, total: int) -> list[str]:
    if tried >= total:
        return []
    return [f"{_OPENING}it tried {tried:,} of {total:,} keys. The mark of another key would be missed."]


def exclusion_warnings(result: Detection) -> list[str]:
    """For a signature, because an earlier `dipmark verify` shows warnings but does not know `excluded`."""
    if result.verdict == "watermarked" or not (result.excluded and result.excluded.spans):
        return []
    return [f"{_OPENING}{result.excluded.length:,} characters were excluded. A mark in them would be missed."]


def is_about_a_choice(warning: str) -> bool:
    return warning.startswith(_OPENING)


def warnings_for(verdict: str, own: Iterable[str], of_choices: Iterable[str]) -> list[str]:
    """A mark that was found stands, whatever was chosen."""
    is_negative = verdict in ("not_detected", "too_short")
    return list(dict.fromkeys([*of_choices, *own] if is_negative else own))


def _is_utf8(encoding: str) -> bool:
    with suppress(LookupError, ValueError):
        return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")
    return False
