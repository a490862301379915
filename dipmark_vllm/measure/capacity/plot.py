"""A run's detection rate by length, one row of panels a group."""

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from dipmark_vllm.display import printable
from dipmark_vllm.measure.capacity.estimates import LEVELS, UNITS
from dipmark_vllm.measure.capacity.run import Run
from dipmark_vllm.measure.capacity.table import describe


def plot(run: Run, before: Run | None = None) -> Figure:
    groups = list(dict.fromkeys(cell.group for cell in run.cells))
    temperatures = sorted({cell.temperature for cell in run.cells})
    figure = Figure(figsize=(9, 0.6 + 2.6 * len(groups)), layout="constrained")
    title = describe(run)
    if run.detector_model:
        title += printable(f"\nsolid: no model; dotted: with {run.detector_model}")
    if before:
        title += f"\ndashed: no model, {describe(before)}"
    figure.suptitle(title, fontsize=10, parse_math=False)
    panels = figure.subplots(len(groups), len(UNITS), sharey=True, squeeze=False)
    for cell in run.cells:
        earlier = before.cell(cell.group, cell.temperature) if before else None
        colour = f"C{temperatures.index(cell.temperature)}"
        for axes, unit in zip(panels[groups.index(cell.group)], UNITS, strict=True):
            curve = cell.detection[unit]
            lengths = [rate.length for rate in curve]
            axes.plot(lengths, [rate.value for rate in curve], colour, label=f"T={cell.temperature:g}")
            axes.fill_between(
                lengths, [r.low for r in curve], [r.high for r in curve], color=colour, alpha=0.12, lw=0
            )
            if helped := cell.detection_with_model.get(unit):
                axes.plot(
                    [rate.length for rate in helped], [rate.value for rate in helped], colour + ":", lw=2
                )
            if earlier:
                curve = earlier.detection[unit]
                axes.plot([rate.length for rate in curve], [rate.value for rate in curve], colour + "--")
    for group, row in zip(groups, panels, strict=True):
        for axes, unit in zip(row, UNITS, strict=True):
            axes.set_xlim(8, max(axes.get_xlim()[1], 32))
            axes.set_xscale("log", base=2)
            axes.set(xlabel=unit, ylim=(0, 1.02), yticks=[0, *(level / 100 for level in LEVELS)])
            axes.set_title(printable(group), loc="left", fontsize=10, parse_math=False)
            axes.xaxis.set_major_formatter(ScalarFormatter())
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.grid(alpha=0.3)
        row[0].set_ylabel("detected")
        row[0].legend(loc="upper left", frameon=False)
    return figure
