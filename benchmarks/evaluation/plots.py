"""The report's plots."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from benchmarks.evaluation.arms import ARMS
from benchmarks.evaluation.estimators import share_interval
from benchmarks.evaluation.tables import EDITS, MARKED, SETTINGS, TITLES, WINDOWS, Results

FEWEST_REPLIES = 20


def plot_detection(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    panels = figure.subplots(2, len(SETTINGS), sharex=True, sharey=True)
    for study, column in zip(SETTINGS, panels.T, strict=True):
        column[0].set_title(TITLES[study], fontsize=10)
        column[1].set_xlabel("tokens")
        for colour, arm in enumerate(MARKED):
            cuts = {length: results.scored(study, arm).cut(length) for length in range(10, 261, 10)}
            cuts = {length: cut for length, cut in cuts.items() if len(cut.replies) >= FEWEST_REPLIES}
            for axes, threshold in zip(column, (1e-2, 1e-4), strict=True):
                shares = [share_interval(cut.replies, cut.detected(threshold)) for cut in cuts.values()]
                value, low, high = np.reshape(shares, (-1, 3)).T
                axes.plot(list(cuts), value, f"C{colour}", label=arm, lw=2.2 if arm == "layered" else 1.2)
                axes.fill_between(list(cuts), low, high, color=f"C{colour}", alpha=0.13, lw=0)
                axes.grid(True, alpha=0.3)
    for axes, label in zip(panels[:, 0], ("1e-2", "1e-4"), strict=True):
        axes.set(ylabel=f"detected at {label}", ylim=(0, 1.02), xlim=(0, 260))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(
        *panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=90)


def plot_windows(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes, windows = figure.subplots(), [ARMS[arm].window for arm in WINDOWS]
    for attack in EDITS:
        draws = np.array([results.surviving_signal(arm, attack) for arm in WINDOWS])
        axes.plot(windows, draws[:, 0], "o-", label=attack)
        axes.fill_between(windows, *np.nanpercentile(draws[:, 1:], [2.5, 97.5], axis=1), alpha=0.15)
    axes.plot(windows, 0.8 ** (np.array(windows) + 1), "k:", label="0.8 ^ (window + 1)")
    axes.set(xlabel="window", ylabel="signal left, layered", xticks=windows, ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=90)
