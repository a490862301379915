"""`dipmark audit`: sum up an audit log."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dipmark_vllm.audit.sums import LONG_REPLY, Sums, sum_up
from dipmark_vllm.cli.listing import JsonRowsOption, print_rows
from dipmark_vllm.display import counted, printable

_HEADINGS = {
    "day": "day (UTC)",
    "tenant": "tenant",
    "replies": "replies",
    "refused": "refused",
    "long": f"over {LONG_REPLY} tokens",
    "marked": "of those, marked",
    "detected": "detected",
}


def audit(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG", hidden=True)],
    as_json: JsonRowsOption = False,
) -> None:
    """Sum up audit logs by day and tenant. Exits 2 if any line was not a record.

    Each LOG is plain or .gz.
    """
    sums, bad_lines = sum_up(dict.fromkeys(logs))
    print_rows([each.to_dict() if as_json else _shown(each) for each in sums], _HEADINGS, as_json)
    if bad_lines:
        skipped = (
            f"skipped {counted(len(bad_lines), 'line')} that held no record; the first is {bad_lines[0]}"
        )
        print(printable(f"dipmark: {skipped}"), file=sys.stderr)
        raise typer.Exit(2)


def _shown(sums: Sums) -> dict[str, Any]:
    def share(count: int) -> str:
        return f"{count / sums.long_replies:.1%}" if sums.long_replies else "-"

    return {
        "day": sums.day,
        "tenant": sums.tenant,
        "replies": f"{sums.outcomes.total() - sums.outcomes['refused']:,}",
        "refused": f"{sums.outcomes['refused']:,}",
        "long": f"{sums.long_replies:,}",
        "marked": share(sums.long_marked),
        "detected": share(sums.long_detected),
    }


def register(app: typer.Typer) -> None:
    app.command()(audit)
