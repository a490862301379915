"""Printing tables, and rows as a table or as JSON."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dipmark_vllm.display import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

_UNLIMITED_WIDTH = 1 << 20

JsonRowsOption = Annotated[bool, typer.Option("--json", help="Print one JSON object for each row.")]


def print_rows(rows: Sequence[Mapping[str, Any]], headings: Mapping[str, str], as_json: bool) -> None:
    """`headings` maps the fields to show to their titles. A column that is empty throughout is left out."""
    if as_json:
        for row in rows:
            print(json.dumps(row))
        return
    from rich.table import Table

    shown = [name for name in headings if not rows or any(row[name] is not None for row in rows)]
    table = Table(box=None, pad_edge=False)
    for name in shown:
        table.add_column(headings[name], overflow="fold")
    for row in rows:
        table.add_row(*("-" if row[name] is None else printable(row[name]) for name in shown))
    print_tables(table)


def print_tables(*parts: "RenderableType") -> None:
    """Cells are never taken for markup. Only a terminal has a width to wrap them to."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else _UNLIMITED_WIDTH
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    with console.capture() as drawn:
        console.print(*parts, sep="\n")
    for line in drawn.get().removesuffix("\n").split("\n"):
        print(line.rstrip())  # Rich pads the last column too
