"""What tests of every part share."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tomlkit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET = "00112233445566778899aabbccddeeff"
DATA = Path(__file__).parent / "data"


def write_config(path, keys=None, **top):
    """A hand-written config. `keys` maps ids to fields that differ from the default; the first is active."""
    keys = keys or {"main": {}}
    tables = {key_id: {"secret": SECRET, "tokenizer": MODEL, **fields} for key_id, fields in keys.items()}
    path.write_text(tomlkit.dumps({"format": 1, "active": next(iter(keys)), **top, "keys": tables}))
    return path


def dipmark(*args, **options):
    """Run the command as a user would."""
    command = [sys.executable, "-m", "dipmark_vllm", *map(str, args)]
    return subprocess.run(command, capture_output=True, **{"text": True, "timeout": 600, **options})


def missing(what):
    """Skip a test that lacks `what`. CI installs everything, so there it fails instead."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    return shutil.which(name) or missing(f"the program {name}")


def wait_for(condition, seconds=60):
    """The first true value of `condition`. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return value
