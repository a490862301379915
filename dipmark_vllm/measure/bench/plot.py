"""A load test's figures against concurrency."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dipmark_vllm.measure.bench.results import ARMS, Arm, Report

_COLOURS = {"baseline": "black", "off": "0.45", "on": "C0", "mix": "C1"}


def plot(report: Report) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    title = f"{report.model}, {report.plan['output_tokens']} tokens a reply"
    figure.suptitle(title, fontsize=11, parse_math=False)
    (speed, ratio), (first_token, per_token) = figure.subplots(2, 2, sharex=True)
    levels = sorted({row.concurrency for row in report.rows})
    reference: Arm = "baseline" if report.baseline_url else "off"
    for index, arm in enumerate(ARMS):
        rows = [row for row in report.rows if row.arm == arm]
        if not rows:
            continue
        x = [levels.index(row.concurrency) + 0.04 * (index - 2) for row in rows]  # nudged, as arms coincide
        style = {"color": _COLOURS[arm], "marker": "o", "markersize": 4}
        speeds = [row.tokens_per_second for row in rows]
        _bars(speed, x, [(each.median, each.low, each.high) for each in speeds], label=arm, **style)
        ratios = [row.ratios[reference] for row in rows if reference in row.ratios]
        if len(ratios) == len(rows):
            points = [(each.mean, *(each.interval or (each.mean, each.mean))) for each in ratios]
            _bars(ratio, x, points, **style)
        for axes, name in ((first_token, "first_token_ms"), (per_token, "per_token_ms")):
            axes.plot(x, [getattr(row, name).p50 for row in rows], **style)
            axes.plot(x, [getattr(row, name).p99 for row in rows], ":", color=_COLOURS[arm], marker="_")
    ratio.axhline(1, color=_COLOURS[reference], linewidth=1)
    speed.legend(frameon=False)
    for axes, heading in (
        (speed, "Tokens a second (bars: range over rounds)"),
        (ratio, f"Throughput over {reference} (bars: 95% interval)"),
        (first_token, "Time to first token, ms (dotted: p99)"),
        (per_token, "Time per token, ms (dotted: p99)"),
    ):
        axes.set_title(heading, loc="left", fontsize=10)
        axes.set_xticks(range(len(levels)), map(str, levels))
        axes.grid(alpha=0.3)
        if axes is not ratio:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    for axes in (first_token, per_token):
        axes.set_xlabel("concurrent streams")
    return figure


def _bars(axes: Axes, x: list[float], points: list[tuple[float, float, float]], **style: Any) -> None:
    middle, low, high = np.transpose(points)
    axes.errorbar(x, middle, [middle - low, high - middle], capsize=3, **style)
