"""A load test's figures, for a terminal 80 columns wide."""

from rich import box
from rich.table import Table

from dipmark_vllm.measure.bench.results import Percentiles, Report

_HEADINGS = (
    "streams",
    "arm",
    "tokens/s",
    "1st token\nms p50/p99",
    "per token\nms p50/p99",
)


def tables(report: Report) -> list[Table | str]:
    ratios = _ratios(report)
    return [_figures(report), "", ratios] if ratios.rows else [_figures(report)]


def _empty(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def _ratios(report: Report) -> Table:
    ratios = _empty("streams", "tokens/s of", "ratio", "95% interval", "")
    for row in report.rows:
        for other, ratio in row.ratios.items():
            ratios.add_row(
                str(row.concurrency),
                f"{row.arm} over {other}",
                f"{ratio.mean:.3f}",
                "{:.3f} to {:.3f}".format(*ratio.interval) if ratio.interval else "unknown",
                "too wide" if ratio.too_wide else "",
            )
    return ratios


def _figures(report: Report) -> Table:
    figures = _empty(*_HEADINGS, "errors", "detected")
    for row in report.rows:
        found = [part for part in (row.marked, row.unmarked) if part]
        figures.add_row(
            str(row.concurrency),
            row.arm,
            _number(row.tokens_per_second.median),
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
