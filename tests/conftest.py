import os
import shutil

import numpy as np
import pytest
from hypothesis import settings

from dipmark_vllm.launch.plan import CPU_ENVIRONMENT
from tests.support import write_config

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

HAS_GPU = shutil.which("nvidia-smi") is not None and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
if not HAS_GPU:
    os.environ.update(CPU_ENVIRONMENT)  # read when Triton and vLLM are first imported
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def no_ambient_config(monkeypatch):
    monkeypatch.delenv("DIPMARK_CONFIG", raising=False)


@pytest.fixture
def config_file(tmp_path):
    return write_config(tmp_path / "dipmark.toml")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from tests.server import serving

    config = write_config(tmp_path_factory.mktemp("server") / "dipmark.toml")
    # Small blocks, so that short prompts reach the prefix cache.
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with serving(config, "--block-size", 32, *tools) as running:
        yield running


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, tests that share a server go to one worker, so that it starts once."""
    for item in items:
        shared = "server" if "server" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(shared))


@pytest.fixture
def marked_ids():
    """Makes the token ids of a reply that `watermark` marked, at the highest entropy."""

    def generate(watermark, length=80, seed=0, tokens=range(1, 1001)):
        rng = np.random.default_rng(seed)
        ids = rng.choice(tokens, watermark.window).tolist()
        while len(ids) < length:
            p = watermark.reweight(
                ids[-watermark.window :], np.array(tokens), np.full(len(tokens), 1 / len(tokens))
            )
            ids.append(int(rng.choice(tokens, p=p)))
        return ids

    return generate
