import os

import numpy as np
import pytest
from hypothesis import settings

from benchmarks.device import NO_GPU, has_gpu
from dipmark_vllm import Detector
from dipmark_vllm.launch.device import CPU_ENVIRONMENT
from tests.support import write_config
from tests.texts import corpus

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

HAS_GPU = has_gpu()
if not HAS_GPU:
    os.environ.update(CPU_ENVIRONMENT)  # read when Triton and vLLM are first imported
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
# It would move with XDG_CACHE_HOME, and vLLM would inspect each architecture anew in every run.
os.environ.setdefault("VLLM_CACHE_ROOT", os.path.expanduser("~/.cache/vllm"))


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail without a GPU, or if a test is skipped")


def pytest_configure(config):
    config.addinivalue_line("markers", "hub: runs on a GPU too, and needs files from the hub")
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError(NO_GPU)


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--require-gpu") and reporter and reporter.stats.get("skipped"):
        reporter.line("")
        for report in reporter.stats["skipped"]:
            reporter.write_line(f"With --require-gpu, it is a failure that {report.nodeid} was skipped.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture
def config_file(tmp_path):
    return write_config(tmp_path / "dipmark.toml")


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from tests.server import serving

    config = write_config(tmp_path_factory.mktemp("server") / "dipmark.toml")
    # Small blocks, so that short prompts reach the prefix cache.
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with serving(config, "--block-size", 32, *tools, VLLM_PLUGINS="dipmark_detector") as running:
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


@pytest.fixture(autouse=True)
def no_ambient_state(monkeypatch, tmp_path_factory):
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)  # or it would move with XDG_CACHE_HOME
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # as `dipmark detect` would, but undone afterwards
    for name in ("DIPMARK_CONFIG", "DIPMARK_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("key") / "dipmark.toml")


@pytest.fixture(scope="session")
def detector(config):
    return Detector.from_config(config)


@pytest.fixture(scope="session")
def english():
    return corpus("English")


@pytest.fixture
def run(config, monkeypatch, capsys):
    """`dipmark ARGS` in this process: the exit status, stdout and stderr."""
    from dipmark_vllm.cli.main import main

    def run(*arguments):
        monkeypatch.setenv("DIPMARK_CONFIG", str(config))
        monkeypatch.setattr("sys.argv", ["dipmark", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
