"""What can be checked of the GPU benchmarks on any machine."""

import shlex
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import gpu


def test_a_piece_is_saved_as_passed_only_if_it_passed_in_time(tmp_path):
    pieces = {"good": ["this"], "bad": ["no_such_module"], "slow": ["timeit", "import time; time.sleep(60)"]}
    passed = [
        gpu.run_piece(name, words, tmp_path, 1 if name == "slow" else 60) for name, words in pieces.items()
    ]
    assert passed == [True, False, False]
    assert {file.name for file in tmp_path.iterdir()} == {
        "good.txt",
        "bad.unfinished.txt",
        "slow.unfinished.txt",
    }


def test_the_pieces_exist_and_hold_every_gpu_test():
    commands = [shlex.split(command) for command in gpu.PIECES.values()]
    assert all(find_spec(module) for module, *_ in commands)
    root = Path(__file__).parents[2]
    named = [root / word for command in commands for word in command if word.startswith("tests/")]
    gpu_tests = [file for file in (root / "tests").rglob("test_*.py") if "mark." + "gpu" in file.read_text()]
    assert gpu_tests and all(any(file.is_relative_to(place) for place in named) for file in gpu_tests)


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["unmarked", "no-op", "entry paper", "serve layered"])
def test_the_step_benchmark_drives_each_sampler(arm):
    import tests.engine.rig  # noqa: F401  # the CPU's operators
    from benchmarks import sampler_step

    rig = sampler_step.make_rig(arm, sampler_step.Cell(500, "top-p", "peaked", 2, marked="half"))
    logits = torch.zeros(2, 500, device=sampler_step.DEVICE)
    logits[:, 7] = 50
    assert rig.sample(logits).tolist() == [7, 7]
