"""A tenant's floor, in each of the ways that TOML can write it."""

import pytest

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.access import digest_of
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.holders import add_tenant, renew, revoke
from dipmark_vllm.keys.watch import ConfigWatch

FORMS = [
    "floor = { temperature = 0.9 }\n",
    "floor.temperature = 0.9\n",
    "[tenants.acme.floor]\ntemperature = 0.9\n",
    "[floor]\ntop_p = 0.8\n[tenants.acme.floor]\ntemperature = 0.9\n",
]


@pytest.fixture
def text(path):
    add_tenant(path, "acme", None, own_key=False)
    return path.read_text()


@pytest.mark.parametrize("floor", FORMS)
def test_commands_keep_the_floor(path, text, floor):
    path.write_text(text + floor)
    revoke(path, "tenants", "acme")
    assert KeyConfig.load(path).tenants["acme"].revoked
    api_key = renew(path, "tenants", "acme", keep_old=False)
    config = KeyConfig.load(path)
    assert config.tenants["acme"].api_key_sha256 == [digest_of(api_key)]
    assert dict(config.floor_of("acme")) == dict(config.floor) | {"temperature": 0.9}


@pytest.mark.parametrize("floor", FORMS)
def test_a_floor_hides_no_revocation_in_a_broken_file(path, text, floor):
    path.write_text(text + floor)
    watch = ConfigWatch(path)
    path.write_text(f"{text}revoked = true\n{floor}[broken")
    watch.refresh()
    assert watch.config.tenants["acme"].revoked


@pytest.mark.parametrize(("own", "is_kept"), [(0.9, True), (0.1, False)])
def test_a_lost_floor_is_kept_if_it_was_the_stricter(path, text, own, is_kept):
    path.write_text(f"{text}[tenants.acme.floor]\ntemperature = {own}\n")
    watch = ConfigWatch(path)
    path.write_text(text)
    watch.refresh()
    assert (watch.config.floor_of("acme").temperature == own) == bool(watch.problem) == is_kept


def test_a_field_outside_its_floor_is_told_where_it_belongs(path, text):
    path.write_text(f"{text}raise_requests = true\n")
    with pytest.raises(ConfigError, match=r"raise_requests: belongs in \[floor\] or \[tenants.NAME.floor\]"):
        KeyConfig.load(path)
