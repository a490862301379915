"""What can be checked of the GPU benchmarks on any machine."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from benchmarks import gpu


def test_a_piece_is_saved_as_passed_only_if_it_did_something_and_passed_in_time(tmp_path):
    results = gpu.Results(tmp_path, "source")
    outcomes = results.run({"good": ["this"], "bad": ["no_such_module"], "silent": ["string"]}, 60)
    outcomes |= results.run({"slow": ["timeit", "import time; time.sleep(60)"]}, 0.1)
    assert outcomes == {"good": "passed", "bad": "failed", "silent": "failed", "slow": "out of time"}
    unfinished = {f"{name}.unfinished.txt" for name in ("bad", "silent", "slow")}
    assert {file.name for file in tmp_path.iterdir()} == {"good.txt", *unfinished}


def test_a_result_counts_only_for_the_same_source_and_arguments(tmp_path):
    runs = [("old", "this"), ("old", "this"), ("new", "this"), ("new", "no_such_module")]
    outcomes = [gpu.Results(tmp_path, source).run({"a": [module]}, 60)["a"] for source, module in runs]
    assert outcomes == ["passed", "passed before", "passed", "failed"]
    assert not (tmp_path / "a.txt").exists()


def test_the_digest_follows_the_source_and_the_libraries(tmp_path, monkeypatch):
    (tmp_path / "dipmark_vllm/__pycache__").mkdir(parents=True)
    digests = []
    for file, text in (("a.py", "1"), ("__pycache__/a.pyc", "1"), ("a.py", "2")):
        (tmp_path / "dipmark_vllm" / file).write_text(text)
        digests.append(gpu.source_digest(tmp_path))
    monkeypatch.setattr(gpu.metadata, "version", lambda _: "another")
    assert digests[0] == digests[1] != digests[2] != gpu.source_digest(tmp_path)


@pytest.mark.parametrize(
    ("module", "left"),
    [
        ("this", {"Not run, as the hub cannot be reached": ["adapter"]}),
        ("absent", {"Failed": ["kernel-tests"], "Not run, as the tests did not pass": ["step", "adapter"]}),
    ],
)
def test_what_was_not_run_is_named(tmp_path, monkeypatch, module, left):
    monkeypatch.setattr(gpu, "reaches_hub", lambda: False)
    pieces = {"kernel-tests": [module], "step": ["this"], "adapter": ["this"]}
    assert gpu.run_in_order(pieces, gpu.Results(tmp_path, "source"), 60) == left


def test_the_compilation_config_reaches_every_benchmark_that_starts_an_engine():
    for name in gpu.PIECES:
        arguments = gpu.arguments_of(name, compilation_config='{"mode": 0}', rounds=2)
        starts_an_engine = arguments[0] in ("benchmarks.serving", "benchmarks.drafts", "benchmarks.engine")
        assert ('{"mode": 0}' in arguments) == starts_an_engine


@pytest.mark.slow
def test_the_commands_tests_fail_without_a_gpu():
    command = [sys.executable, "-m", *gpu.arguments_of("transformers-tests")]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run(command, env=environment, cwd=gpu.ROOT, capture_output=True, text=True)
    assert finished.returncode != 0 and "sees no GPU" in finished.stderr


def test_the_pieces_exist_and_hold_every_gpu_test():
    commands = [gpu.arguments_of(name, compilation_config="{}", rounds=2) for name in gpu.PIECES]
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
    assert rig.next_tokens(logits).tolist() == [7, 7]
