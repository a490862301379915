import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("vocab", [50_257, 262_208])
def test_every_kernel_compiles_for_sm90(vocab):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.draw.compile_for_sm90", str(vocab)]
    compiled = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr
    assert [int(line.split()[1]) > 0 for line in compiled.stdout.splitlines()] == [True] * 5
