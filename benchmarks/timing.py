"""Timing contenders against each other, and the memory of a command."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
from scipy.stats import t

DIPMARK = (sys.executable, "-m", "dipmark_vllm")
# A child inherits its parent's peak memory, so a small parent starts the command and reports it.
_PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, "
    "stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def race(repeats: int, **contenders: Callable[[], object]) -> dict[str, float]:
    """Each contender's best time in seconds, over rounds in which they take turns."""
    seconds = dict.fromkeys(contenders, float("inf"))
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name] = min(seconds[name], time.perf_counter() - start)
    return seconds


def mean_ratio(ours: Sequence[float], theirs: Sequence[float]) -> str:
    """Of paired rounds, with its 95% interval."""
    ratios = np.divide(ours, theirs)
    margin = t.ppf(0.975, len(ratios) - 1) * ratios.std(ddof=1) / len(ratios) ** 0.5
    return f"{ratios.mean():.3f} ± {margin:.3f}"


def detect_command(*arguments: object) -> None:
    command = [*DIPMARK, "detect", "--json", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)


def peak_mib(*arguments: object) -> float:
    """Of `dipmark detect`, or of its largest child process."""
    command = [sys.executable, "-c", _PEAK_MEMORY, *DIPMARK, "detect", "--json", *map(str, arguments)]
    return int(subprocess.check_output(command)) / 1024
