"""`dipmark audit --find`: what it reads, and what it says."""

import json
import math
from pathlib import Path
from typing import Any

from dipmark_vllm.audit.fingerprints import Fingerprinter
from dipmark_vllm.audit.lines import Logs, traffic_of
from dipmark_vllm.audit.log import timestamp
from dipmark_vllm.audit.search import Finding, Match, Search, Stock
from dipmark_vllm.cli.listing import print_rows
from dipmark_vllm.cli.options import audit_secret_file
from dipmark_vllm.detect.texts import content_of
from dipmark_vllm.display import counted, printable
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.reading.reader import Reader
from dipmark_vllm.reading.record import Record

_HEADINGS = {
    "share": "of the text",
    "time": "time (UTC)",
    "request_id": "request",
    "choice": "choice",
    "tenant": "tenant",
    "traffic": "traffic",
    "outcome": "outcome",
    "key_id": "key",
}
_MEANING = "A match shows that the service sent those words. It does not show who first wrote them."
_MISS = "No reply in these logs matches. That does not rule out one that was reworded or is not in them."
_TOO_SHORT = "It is too short to search for. Give 25 words or more."


def print_findings(
    file: Path, logs: Logs, config: Path | None, secret: Path | None, as_json: bool
) -> list[str]:
    """Returns what of `file` could not be searched for."""
    fingerprinter = Fingerprinter.load(audit_secret_file(secret, config))
    records, texts, problems = [], [], []
    for record in Reader().read(file):
        content = content_of(record.text)
        if isinstance(content, str):
            records.append(record)
            texts.append(content)
        else:
            cause = content if isinstance(content, DipmarkError) else "it holds token ids, and no text"
            problems.append(f"{record}: {cause}")
    if not records:
        return problems

    search = Search(fingerprinter, texts)
    search.read(logs)
    gaps = _gaps(search)
    if gaps and not search.searched:
        raise DipmarkError(f"No reply can be searched. {' '.join(gaps)}")
    findings = search.findings()
    for record, finding in zip(records, findings, strict=True):
        if as_json:
            print(json.dumps(_as_json(record, finding, search.searched, gaps)))
        else:
            _print_finding(record, finding)
    if not as_json:
        has_match = any(finding.matches or finding.stock for finding in findings)
        print(f"Replies searched: {search.searched:,}.", *gaps)
        if has_match:
            print(_MEANING)
    return problems


def _gaps(search: Search) -> list[str]:
    causes = {
        "written without --audit-fingerprints": search.without_fingerprints,
        "fingerprinted under another secret": search.under_another_secret,
    }
    return [
        f"The search leaves out {counted(count, 'line')} {cause}." for cause, count in causes.items() if count
    ]


def _warnings_of(record: Record) -> list[str]:
    return list(getattr(record.text, "warnings", ()))


def _as_json(record: Record, finding: Finding, searched: int, gaps: list[str]) -> dict[str, Any]:
    return {
        **record.label(),
        "matches": [_fields(match) for match in finding.matches],
        "stock": finding.stock and _stock_fields(finding.stock),
        "too_short": finding.is_too_short,
        "searched": searched,
        "warnings": [*_warnings_of(record), *gaps],
    }


def _fields(match: Match) -> dict[str, Any]:
    line = match.line
    return {
        **line,
        "time": timestamp(line["time"].timestamp()),
        "traffic": traffic_of(line),
        "share": match.share,
    }


def _stock_fields(stock: Stock) -> dict[str, Any]:
    first, last = timestamp(stock.first.timestamp()), timestamp(stock.last.timestamp())
    return {**stock._asdict(), "first": first, "last": last}


def _print_finding(record: Record, finding: Finding) -> None:
    print(printable(record))
    if finding.matches:
        print_rows([_shown(match) for match in finding.matches], _HEADINGS, as_json=False)
    if finding.stock:
        stock = _stock_fields(finding.stock)
        print(
            f"{_percent(stock['share'])} of it is wording that the service sent often, so that part names no "
            f"request.\nSome of that is in {stock['replies']:,} replies, from {stock['first']} to "
            f"{stock['last']}.\nA shorter period may single one out."
        )
    if not finding.matches and not finding.stock:
        print(_TOO_SHORT if finding.is_too_short else _MISS)
    for warning in _warnings_of(record):
        print(printable(f"Warning: {warning}"))
    print()


def _shown(match: Match) -> dict[str, Any]:
    row = dict.fromkeys(_HEADINGS) | _fields(match)
    return row | {
        "share": _percent(match.share),
        "choice": row["choice"] or None,
        "traffic": None if row["traffic"] == "client" else row["traffic"],
    }


def _percent(share: float) -> str:
    """Rounded down, so that 100% means every letter."""
    return f"{math.floor(100 * share)}%"
