"""A load test's figures against concurrency."""

from matplotlib.figure import Figure

from dipmark_vllm.measure.bench.results import ARMS, Report, Spread

_COLOURS = {"off": "0.45", "on": "C0", "mix": "C1"}


def plot(report: Report) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    title = f"{report.model}, {report.plan['output_tokens']} tokens a reply"
    figure.suptitle(title, fontsize=11, parse_math=False)
    (speed, ratio), (first_token, per_token) = figure.subplots(2, 2, sharex=True)
    levels = sorted({row.concurrency for row in report.rows})
    for index, arm in enumerate(ARMS):
        rows = [row for row in report.rows if row.arm == arm]
        if not rows:
            continue
        x = [levels.index(row.concurrency) + 0.04 * (index - 1) for row in rows]  # nudged, as arms coincide
        style = {"color": _COLOURS[arm], "marker": "o", "markersize": 4}
        for axes, name in ((speed, "tokens_per_second"), (ratio, "ratio_to_off")):
            spreads: list[Spread] = [getattr(row, name) for row in rows]
            if all(spreads):
                bars = [
                    [each.median - each.low for each in spreads],
                    [each.high - each.median for each in spreads],
                ]
                axes.errorbar(x, [each.median for each in spreads], bars, capsize=3, label=arm, **style)
        for axes, name in ((first_token, "first_token_ms"), (per_token, "per_token_ms")):
            axes.plot(x, [getattr(row, name).p50 for row in rows], **style)
            axes.plot(x, [getattr(row, name).p99 for row in rows], ":", color=_COLOURS[arm], marker="_")
    ratio.axhline(1, color=_COLOURS["off"], linewidth=1)
    speed.legend(frameon=False)
    for axes, heading in (
        (speed, "Tokens a second (bars: range over rounds)"),
        (ratio, "Throughput over the unmarked arm's"),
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
