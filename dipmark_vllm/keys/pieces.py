"""A config's text, cut before each table's header, so that one table can be read or changed alone."""

import re
import tomllib
from contextlib import suppress
from typing import Any

SECTIONS = ("keys", "tenants", "analysts")

Place = tuple[str, str]  # a table's section and its name
Tables = dict[Place, dict[str, Any]]

_BEFORE_A_HEADER = re.compile(r"^(?=[ \t]*\[)", re.MULTILINE)
_MOST_BROKEN_LINES = 20


def split(text: str) -> list[str]:
    """The first piece holds the fields above every header. Joined, the pieces are `text` again."""
    may_quote_a_header = '"""' in text or "'''" in text
    return [text] if may_quote_a_header else _BEFORE_A_HEADER.split(text)


def tables_in(document: dict[str, Any]) -> Tables:
    """The keys, tenants and analysts in parsed TOML, which need not be a valid config."""
    return {
        (section, name): table
        for section in SECTIONS
        if isinstance(document.get(section), dict)
        for name, table in document[section].items()
        if isinstance(table, dict)
    }


def salvage(text: str) -> Tables:
    """What can still be read of a text that is not TOML: each table, as far as its first broken line."""
    tables: Tables = {}
    for piece in _BEFORE_A_HEADER.split(text):
        lines = piece.split("\n")
        for end in range(len(lines), 0, -1)[:_MOST_BROKEN_LINES]:
            with suppress(ValueError, RecursionError):
                for place, table in tables_in(tomllib.loads("\n".join(lines[:end]))).items():
                    tables[place] = tables.get(place, {}) | table  # a tenant's floor can be a piece apart
                break
    return tables
