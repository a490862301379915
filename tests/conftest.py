import pytest
from hypothesis import settings

from tests.support import write_config

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_ambient_config(monkeypatch):
    monkeypatch.delenv("DIPMARK_CONFIG", raising=False)


@pytest.fixture
def config_file(tmp_path):
    return write_config(tmp_path / "dipmark.toml")
