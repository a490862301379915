"""Realised against declared false alarms, as a figure."""

import numpy as np
from matplotlib.figure import Figure

from dipmark_vllm.detect.calibration import Calibration


def plot(calibration: Calibration) -> Figure:
    figure = Figure(figsize=(6.4, 4.8), layout="constrained")
    axes = figure.subplots()
    declared = np.array([level.declared for level in calibration.levels])
    floor = declared.min() / 30
    axes.plot(declared, declared, "--", color="grey", label="realised = declared")
    series = {
        "your key": ([level.own for level in calibration.levels], 0.93),
        f"pooled over {calibration.fresh_keys} fresh keys": (
            [level.fresh for level in calibration.levels],
            1.07,
        ),
    }
    for number, (label, (rates, shift)) in enumerate(series.items()):
        axes.vlines(
            declared * shift, [max(r.low, floor) for r in rates], [r.high for r in rates], f"C{number}"
        )
        axes.plot(
            declared * shift, [r.realised or np.nan for r in rates], "o", color=f"C{number}", label=label
        )
    worst = [level.worst_fresh or np.nan for level in calibration.levels]
    axes.plot(declared, worst, "x", color="C3", label="the worst fresh key")
    axes.set(xscale="log", yscale="log", ylim=(floor, 1), xlabel="declared false-alarm rate")
    axes.set(
        ylabel="realised rate, with its 95% interval", title=f"False alarms on {calibration.texts:,} texts"
    )
    axes.legend(title="A bar with no dot: no alarm", loc="lower right")
    return figure
