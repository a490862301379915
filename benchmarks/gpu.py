"""Every GPU test and benchmark, in pieces of under ten minutes: python -m benchmarks.gpu

Each piece's output is saved as it comes. A piece that has passed is skipped, so a stopped run resumes.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

PIECE_SECONDS = 570
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"

# The arguments of `python -m`, most important first.
PIECES = {
    "sampler-tests": "pytest -q tests/engine/test_sampler.py tests/engine/test_policy.py",
    "kernel-tests": "pytest -q tests/draw --ignore tests/draw/test_compiles.py",
    "engine-tests": "pytest -q tests/engine/test_engine.py -k 'not speculation and not drafts'",
    "draft-tests": "pytest -q tests/engine/test_engine.py -k 'speculation or drafts'",
    "start-up-tests": "pytest -q tests/engine/test_startup.py",
    "transformers-tests": "pytest -q tests/adapters/test_transformers.py tests/detect/test_model.py",
    "step": "benchmarks.sampler_step",
    "step-mixed": "benchmarks.sampler_step --mixed",
    **{f"serving-{streams}": f"benchmarks.serving {streams}" for streams in (256, 32, 1)},
    **{
        f"drafts-{method}": f"benchmarks.drafts {method} --model {LARGE} --draft-tokens 3 --max-tokens 256"
        for method in ("keyed", "greedy")
    },
    **{f"engine-{name}": f"benchmarks.engine {name}" for name in ("serve", "gumbel", "entry-point")},
    "model-speed": "benchmarks.model_speed --local-only",
    "adapter": "benchmarks.adapter",
    **{f"step-{vocab}": f"benchmarks.sampler_step --vocab {vocab}" for vocab in (49_152, 262_144)},
}


def run_piece(name: str, arguments: list[str], folder: Path, seconds: float) -> bool:
    """Leaves NAME.txt if it passed, and otherwise NAME.unfinished.txt."""
    output = folder / f"{name}.unfinished.txt"
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with output.open("wb") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            stdout=file,
            stderr=file,
            env=environment,
            start_new_session=True,
        )
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    finally:
        _stop(process)
    if process.returncode == 0:
        output.replace(folder / f"{name}.txt")
    return process.returncode == 0


def _stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt first, so that a piece ends the server that it started."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(25)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def main(
    names: Annotated[list[str] | None, typer.Argument(help=f"Only these, of {', '.join(PIECES)}.")] = None,
    folder: Annotated[Path, typer.Option(help="Where the results go.")] = Path("results/gpu"),
    minutes: Annotated[float, typer.Option(help="Stop after this long.")] = float("inf"),
) -> None:
    import torch

    if unknown := set(names or ()) - PIECES.keys():
        raise typer.BadParameter(f"There is no piece {min(unknown)}.")
    if not torch.cuda.is_available():
        raise SystemExit("No GPU is visible, and these tests would pass on the CPU without showing anything.")
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + 60 * minutes
    unfinished = []
    for name in names or PIECES:
        if (folder / f"{name}.txt").exists():
            continue
        seconds = min(PIECE_SECONDS, deadline - time.monotonic())
        if seconds > 0 and run_piece(name, shlex.split(PIECES[name]), folder, seconds):
            print(f"passed  {name}", flush=True)
        else:
            unfinished.append(name)
    if unfinished:
        raise SystemExit(f"These failed or ran out of time: {', '.join(unfinished)}. See {folder}.")


if __name__ == "__main__":
    typer.run(main)
