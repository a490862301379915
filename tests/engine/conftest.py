import pytest

from tests.support import write_config


@pytest.fixture
def model(tmp_path, monkeypatch):
    """A tiny model with the keys `main` and `other`, in the config that DIPMARK_CONFIG names."""
    from tests.engine.rig import KEYS, tiny_model

    keys = {
        key_id: {**key.model_dump(exclude_unset=True), "secret": key.secret.get_secret_value()}
        for key_id, key in KEYS.items()
    }
    monkeypatch.setenv("DIPMARK_CONFIG", str(write_config(tmp_path / "dipmark.toml", keys)))
    return tiny_model(tmp_path / "tiny")
