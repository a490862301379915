"""A load test's figures, for a terminal 80 columns wide."""

from rich import box
from rich.table import Table

from dipmark_vllm.measure.bench.results import Percentiles, Report

_HEADINGS = (
    "streams",
    "arm",
    "tokens/s",
    "over off\n(range)",
    "1st token\nms p50/p99",
    "per token\nms p50/p99",
)


def table(report: Report) -> Table:
    figures = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0)
    for heading in (*_HEADINGS, "errors", "detected"):
        figures.add_column(heading, justify="right", overflow="fold")
    for row in report.rows:
        ratio = row.ratio_to_off
        found = [part for part in (row.marked, row.unmarked) if part]
        figures.add_row(
            str(row.concurrency),
            row.arm,
            _number(row.tokens_per_second.median),
            f"{ratio.median:.3f} ({ratio.low:.3f}-{ratio.high:.3f})" if ratio else "",
            _pair(row.first_token_ms),
            _pair(row.per_token_ms),
            str(row.errors),
            f"{sum(part.alone for part in found)}/{sum(part.replies for part in found)}",
            end_section=row.arm == "mix",
        )
    return figures


def _pair(times: Percentiles) -> str:
    return f"{_number(times.p50)}/{_number(times.p99)}"


def _number(value: float) -> str:
    return f"{value:.1f}" if value < 100 else f"{value:.0f}"
