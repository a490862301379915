import pytest

from dipmark_vllm.keys.edits import NewKey, create_config
from tests.keys.tiny import tiny_tokenizer


@pytest.fixture
def small(tmp_path):
    return tiny_tokenizer(tmp_path / "small.json", "a", "b")


@pytest.fixture
def path(tmp_path, small):
    create_config(tmp_path / "keys" / "dipmark.toml", small, NewKey("first"))
    return tmp_path / "keys" / "dipmark.toml"
