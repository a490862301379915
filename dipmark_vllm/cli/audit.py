"""`dipmark audit`: sum up audit logs, or find a reply's request in them."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from dipmark_vllm.audit.lines import Logs, Period
from dipmark_vllm.audit.sums import LONG_REPLY, Sums, sum_up, totals
from dipmark_vllm.cli.listing import JsonRowsOption, print_rows
from dipmark_vllm.cli.options import AuditSecretOption, ConfigOption
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError

_COUNTS = {"replies": "replies", "refused": "refused", "tokens": "tokens"}
_SHARES = {
    "detected_token_share": "detectable",
    "marked_token_share": "marked",
    "detected_share": f"detectable over {LONG_REPLY}",
}
_HEADINGS = {"day": "day (UTC)", "tenant": "tenant", **_COUNTS, **_SHARES}
_TITLES = {"client": "Clients", "probe": "Probes", "server": "The server's own scoring"}
_LEGEND = f"""\
detectable: the share of tokens that are in replies which the count detects, without a model
marked: the share of tokens that are in marked replies
detectable over {LONG_REPLY}: the share of replies over {LONG_REPLY} tokens that the count detects"""


def audit(
    logs: Annotated[list[Path], typer.Argument(metavar="LOG", hidden=True)],
    since: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="Start at this day or time, such as 2027-01-04.", show_default=False
        ),
    ] = None,
    until: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="Stop at the end of this day, or just before this time.", show_default=False
        ),
    ] = None,
    only_totals: Annotated[
        bool, typer.Option("--totals", help="Print only the totals, without a row for each day.")
    ] = False,
    find: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Find the requests whose replies contained this file's text.",
            show_default=False,
        ),
    ] = None,
    config: ConfigOption = None,
    audit_secret: AuditSecretOption = None,
    as_json: JsonRowsOption = False,
) -> None:
    """Sum up audit logs by day and tenant, or find a reply's request. Exits 2 if any input was bad.

    Each LOG is plain or .gz. Times are in UTC, unless they carry an offset. --find needs a log that was
    written with `dipmark serve --audit-fingerprints`.
    """
    lines = Logs(logs, Period.between(since, until))
    if find is None:
        if audit_secret:
            raise DipmarkError("--audit-secret goes with --find.")
        _print_sums(sum_up(lines), only_totals, as_json)
        problems = []
    else:
        from dipmark_vllm.cli.audit_find import print_findings

        if only_totals:
            raise DipmarkError("Give --find or --totals, not both.")
        problems = print_findings(find, lines, config, audit_secret, as_json)
    problems += lines.problems()
    for problem in problems:
        print(printable(f"dipmark: {problem}"), file=sys.stderr)
    if problems:
        raise typer.Exit(2)


def _print_sums(daily: list[Sums], only_totals: bool, as_json: bool) -> None:
    if as_json:  # days and totals never come together, so that a program can add up the rows
        print_rows([each.to_dict() for each in (totals(daily) if only_totals else daily)], {}, as_json)
        return
    if not daily:
        print("The logs hold no record of that period.")
        return
    for traffic, title in _TITLES.items():
        if days := [each for each in daily if each.traffic == traffic]:
            print(title)
            print_rows([_shown(each) for each in _rows(days, only_totals)], _HEADINGS, as_json)
            print()
    print(_LEGEND)


def _rows(days: list[Sums], only_totals: bool) -> list[Sums]:
    """Without the totals that would only repeat another row."""
    *by_tenant, whole = totals(days)
    if len(by_tenant) == 1:
        summed = by_tenant
    elif only_totals or days[0].day != days[-1].day:
        summed = [*by_tenant, whole]
    else:
        summed = [whole]
    return summed if only_totals else days + summed


def _shown(sums: Sums) -> dict[str, Any]:
    row = sums.to_dict()
    return {
        "day": sums.day or "total",
        "tenant": sums.tenant,
        **{name: f"{row[name]:,}" for name in _COUNTS},
        **{name: None if row[name] is None else f"{row[name]:.1%}" for name in _SHARES},
    }


def register(app: typer.Typer) -> None:
    app.command()(audit)
