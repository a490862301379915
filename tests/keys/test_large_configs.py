import tomllib

import pytest

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.config import MAX_CONFIG_BYTES, KeyConfig
from dipmark_vllm.keys.edits import NewKey, add_keys
from dipmark_vllm.keys.holders import add_tenant


def with_tenants(path, tenants, keys_each=1):
    """Tenants and their keys alternate, as `tenants add` leaves them."""
    first = KeyConfig.load(path).keys["first"]
    tables = []
    for tenant in range(tenants):
        tables.append(f'[tenants.t{tenant}]\napi_key_sha256 = ["{tenant:064x}"]\n')
        tables += [
            f'[keys.t{tenant}-{key}]\ntenant = "t{tenant}"\nsecret = "{tenant:016x}{key:016x}"\n'
            f'tokenizer_fingerprint = "{first.tokenizer_fingerprint}"\ntokenizer = "{first.tokenizer}"\n'
            for key in range(keys_each)
        ]
    active = ["first", *(f"t{tenant}-0" for tenant in range(tenants))]
    path.write_text("\n".join([path.read_text().replace('active = "first"', f"active = {active}"), *tables]))


@pytest.mark.slow
def test_a_rotation_parses_the_config_a_few_times_however_many_tenants_it_has(path, monkeypatch):
    with_tenants(path, 100)
    parsed, loads = [], tomllib.loads
    monkeypatch.setattr(tomllib, "loads", lambda text: parsed.append(len(text)) or loads(text))
    added = add_keys(path, activate=True)
    assert sum(parsed) < 4 * path.stat().st_size
    assert len(added) == 101 and KeyConfig.load(path).active == added


@pytest.mark.slow
def test_6000_keys_load(path):
    with_tenants(path, 500, 12)
    assert len(KeyConfig.load(path).keys) == 6001


@pytest.mark.slow
def test_an_edit_past_the_limit_is_refused_and_leaves_nothing_behind(path):
    add_keys(path, key=NewKey("second", secret_file=path.parent / "second.secret"), activate=True)
    start = path.read_bytes() + b"[floor]\n#"
    full = start + "ż".encode() * ((MAX_CONFIG_BYTES - len(start) - 100) // 2)
    path.write_bytes(full)
    files = set(path.parent.iterdir())
    with pytest.raises(ConfigError, match="too large to load, so nothing was changed"):
        add_tenant(path, "acme", None, own_key=True)
    assert path.read_bytes() == full and set(path.parent.iterdir()) == files
