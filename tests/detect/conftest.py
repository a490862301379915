import pytest

from benchmarks.detection_texts import corpus
from dipmark_vllm import Detector
from tests.support import write_config


@pytest.fixture(autouse=True)
def no_ambient_state(monkeypatch, tmp_path):
    from huggingface_hub.constants import HF_HOME

    monkeypatch.setenv("HF_HOME", HF_HOME)  # or it would move with XDG_CACHE_HOME
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # as `dipmark detect` would, but undone afterwards
    monkeypatch.delenv("DIPMARK_API_KEY", raising=False)


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("key") / "dipmark.toml")


@pytest.fixture(scope="session")
def detector(config):
    return Detector.from_config(config)


@pytest.fixture(scope="session")
def english():
    return corpus("English") or pytest.skip("needs Debian's package `fortunes`")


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
