"""Every GPU test and benchmark, in pieces of under ten minutes: python -m benchmarks.gpu

The tests come first, side by side and on random weights. If they pass, the benchmarks follow one at a time,
and last come the pieces that need the hub. A piece that has passed on the same source is not run again.
"""

import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import typer

from benchmarks.device import NO_GPU, has_gpu
from dipmark_vllm.launch.device import CPU_MODEL

Outcome = Literal["passed", "passed before", "failed", "out of time"]

ROOT = Path(__file__).parents[1]
SOURCES = ("dipmark_vllm/**/*", "benchmarks/**/*.py", "tests/**/*", "pyproject.toml")
LIBRARIES = ("vllm", "torch", "triton", "transformers", "numpy")
PIECE_SECONDS = 570
LARGE = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Pieces are the arguments of `python -m`, most important first. `main` fills in the words in braces.
PYTEST = "pytest --require-gpu -q --tb=short --show-capture=no --disable-warnings"
ENGINE = "--compilation-config {compilation_config}"
DRAFTS = f"benchmarks.drafts --draft-tokens 3 --max-tokens 256 {ENGINE}"
TESTS = {
    "graph-tests": f"{PYTEST} -n 4 tests/engine/test_graphs.py",
    "engine-tests": f"{PYTEST} -n 4 tests/engine/test_engine.py -k 'not tensor_parallel'",
    "sampler-tests": f"{PYTEST} -n 4 tests/engine --ignore tests/engine/test_graphs.py "
    "--ignore tests/engine/test_engine.py",
    "kernel-tests": f"{PYTEST} -n 3 tests/draw --ignore tests/draw/test_compiles.py",
    "transformers-tests": f"{PYTEST} tests/adapters/test_transformers.py -m 'not hub'",
}
BENCHMARKS = {
    "step": "benchmarks.sampler_step",
    "serving": f"benchmarks.serving --rounds {{rounds}} {ENGINE}",
    "step-mixed": "benchmarks.sampler_step --mixed",
    "drafts-random": f"{DRAFTS} keyed --random-weights",
    **{f"engine-{name}": f"benchmarks.engine {name} {ENGINE}" for name in ("serve", "gumbel", "entry-point")},
    **{f"step-{vocab}": f"benchmarks.sampler_step --vocab {vocab}" for vocab in (49_152, 262_144)},
}
NEED_THE_HUB = {
    "chat-model-tests": f"{PYTEST} tests/adapters/test_transformers.py -m hub",
    "detector-model-tests": f"{PYTEST} tests/detect/test_model.py",
    **{f"drafts-{method}": f"{DRAFTS} {method} --model {LARGE}" for method in ("keyed", "greedy")},
    "model-speed": "benchmarks.model_speed --local-only",
    "adapter": "benchmarks.adapter",
}
PIECES = TESTS | BENCHMARKS | NEED_THE_HUB


def source_digest(root: Path = ROOT) -> str:
    """Of the source files and the libraries' versions, which needs no git."""
    digest = hashlib.sha256(repr([_version(library) for library in LIBRARIES]).encode())
    for file in sorted(file for pattern in SOURCES for file in root.glob(pattern)):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(bytes(file.relative_to(root)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None


class Results(NamedTuple):
    """A folder with NAME.txt for a piece that passed, and NAME.unfinished.txt for one that did not."""

    folder: Path
    source: str

    def run(self, pieces: dict[str, list[str]], seconds: float) -> dict[str, Outcome]:
        """Runs the pieces side by side."""
        deadline = time.monotonic() + seconds
        outcomes: dict[str, Outcome] = {}
        processes = {}
        with ExitStack() as running:
            for name, arguments in pieces.items():
                if self._has_passed(name, arguments):
                    outcomes[name] = "passed before"
                elif seconds <= 0:
                    outcomes[name] = "out of time"
                else:
                    processes[name] = self._start(name, arguments, is_alone=len(pieces) == 1)
                    running.callback(_stop, processes[name])
            for name, process in processes.items():
                outcomes[name] = self._finish(name, process, deadline)
        return outcomes

    def _heading(self, arguments: list[str]) -> bytes:
        return f"Source {self.source}: python -m {shlex.join(arguments)}\n".encode()

    def _has_passed(self, name: str, arguments: list[str]) -> bool:
        saved = self.folder / f"{name}.txt"
        return saved.exists() and saved.read_bytes().startswith(self._heading(arguments))

    def _start(self, name: str, arguments: list[str], is_alone: bool) -> subprocess.Popen[bytes]:
        (self.folder / f"{name}.txt").unlink(missing_ok=True)
        threads = {} if is_alone else {"OMP_NUM_THREADS": "1"}
        with (self.folder / f"{name}.unfinished.txt").open("wb", buffering=0) as file:
            file.write(self._heading(arguments))
            return subprocess.Popen(
                [sys.executable, "-m", *arguments],
                stdout=file,
                stderr=file,
                cwd=ROOT,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **threads},
                start_new_session=True,
            )

    def _finish(self, name: str, process: subprocess.Popen[bytes], deadline: float) -> Outcome:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return "out of time"
        output = self.folder / f"{name}.unfinished.txt"
        _heading, _, printed = output.read_bytes().partition(b"\n")
        if process.returncode != 0 or not printed.strip():
            return "failed"
        output.replace(self.folder / f"{name}.txt")
        return "passed"


def _stop(process: subprocess.Popen[bytes]) -> None:
    """An interrupt first, so that a piece ends the server that it started."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(25)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@cache
def reaches_hub() -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(CPU_MODEL, "config.json"), timeout=5)
    except Exception:  # each version of the hub's client raises another HTTP library's errors
        return False
    return True


def arguments_of(name: str, **options: object) -> list[str]:
    return [word.format(**options) for word in shlex.split(PIECES[name])]


def run_in_order(pieces: dict[str, list[str]], results: Results, seconds: float) -> dict[str, list[str]]:
    """The names of the pieces that did not pass, by the reason."""
    deadline = time.monotonic() + seconds
    left: dict[str, list[str]] = {}

    def run(*names: str) -> None:
        started = time.monotonic()
        outcomes = results.run({name: pieces[name] for name in names}, min(PIECE_SECONDS, deadline - started))
        for name, outcome in outcomes.items():
            print(f"{outcome:<14} {name} ({time.monotonic() - started:.0f} s)", flush=True)
            if outcome in ("failed", "out of time"):
                left.setdefault(outcome.capitalize(), []).append(name)

    run(*(name for name in pieces if name in TESTS))
    tests_passed = not left
    for name in (name for name in pieces if name not in TESTS):
        if not tests_passed:
            left.setdefault("Not run, as the tests did not pass", []).append(name)
        elif name in NEED_THE_HUB and not reaches_hub():
            left.setdefault("Not run, as the hub cannot be reached", []).append(name)
        else:
            run(name)
    return left


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help=f"Only these: tests, or of {', '.join(PIECES)}.")
    ] = None,
    folder: Annotated[Path, typer.Option(help="Where the results go.")] = Path("results/gpu"),
    minutes: Annotated[float, typer.Option(help="Stop after this long.")] = float("inf"),
    compilation_config: Annotated[str, typer.Option(help="vLLM's, as JSON, for the benchmarks.")] = "{}",
    rounds: Annotated[int, typer.Option(min=2, max=100, help="Of the serving benchmark, at most.")] = 30,
) -> None:
    chosen = {piece for name in names or PIECES for piece in (TESTS if name == "tests" else [name])}
    if unknown := chosen - PIECES.keys():
        raise typer.BadParameter(f"There is no piece {min(unknown)}.")
    try:
        json.loads(compilation_config)
    except ValueError as error:
        raise typer.BadParameter(f"--compilation-config is not JSON: {error}.") from None
    if not has_gpu():
        raise SystemExit(NO_GPU)
    processors = metadata.entry_points(group="vllm.logits_processors")
    if not any(point.module.startswith("dipmark_vllm") for point in processors):
        raise SystemExit("dipmark-vllm is not installed, so vLLM would not find its entry points.")

    folder.mkdir(parents=True, exist_ok=True)
    options = {"compilation_config": compilation_config, "rounds": rounds}
    pieces = {name: arguments_of(name, **options) for name in PIECES if name in chosen}
    left = run_in_order(pieces, Results(folder, source_digest()), 60 * minutes)
    if left:
        lines = [f"{reason}: {', '.join(unfinished)}." for reason, unfinished in left.items()]
        raise SystemExit("\n".join([*lines, f"See {folder}."]))


if __name__ == "__main__":
    typer.run(main)
