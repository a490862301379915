"""Printing rows as aligned columns, or as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from dipmark_vllm.display import printable

JsonRowsOption = Annotated[bool, typer.Option("--json", help="Print one JSON object a row.")]


def print_rows(rows: Sequence[Mapping[str, Any]], headings: Mapping[str, str], as_json: bool) -> None:
    """`headings` maps the fields to show to their titles. A column that is empty throughout is left out."""
    if as_json:
        for row in rows:
            print(json.dumps(row))
        return
    shown = [name for name in headings if not rows or any(row[name] is not None for row in rows)]
    lines = [[headings[name] for name in shown]]
    lines += [["-" if row[name] is None else printable(row[name]) for name in shown] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
