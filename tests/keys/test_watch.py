"""A running process never goes from closed to open."""

import random
import re
from contextlib import suppress

import pytest

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.access import digest_of
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.edits import NewKey, add_keys, retire_key
from dipmark_vllm.keys.holders import add_analyst, add_tenant, renew, revoke
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.watch import ConfigWatch
from tests.support import SECRET


def rotate(path, key_id=None, **fields):
    return add_keys(path, key=NewKey(key_id, **fields), activate=True)


def life_of(path):
    """Takes a config through the commands, and stops after each."""
    yield add_analyst(path, "ada", 10)
    yield add_tenant(path, "acme", "required", own_key=True)
    yield rotate(path)
    yield retire_key(path, "first")
    yield add_analyst(path, "bob", 5)
    yield revoke(path, "analysts", "bob")
    yield renew(path, "analysts", "ada", keep_old=False)
    yield add_tenant(path, "gone", "always", own_key=False)
    yield revoke(path, "tenants", "gone")
    yield add_keys(path, key=NewKey("spare", tenant="acme"), activate=False)
    yield add_keys(path, key=NewKey("leaked", tenant="acme"), activate=False)
    yield retire_key(path, "leaked")
    yield add_tenant(path, "last", "required", own_key=False)


def api_key_rights(config):
    tenants = {(name, each.policy): each for name, each in config.tenants.items()}
    analysts = {(name, each.texts_per_hour): each for name, each in config.analysts.items()}
    allowed = {terms: holder for terms, holder in (tenants | analysts).items() if not holder.revoked}
    return {(terms, digest) for terms, holder in allowed.items() for digest in holder.api_key_sha256}


def marking_rights(config):
    return {(key.draw_fingerprint, key.tenant) for key in config.keys.values() if not key.retired}


def rights(config):
    through_gateway = {(name, each.policy) for name, each in config.tenants.items() if not each.revoked}
    return api_key_rights(config) | marking_rights(config) | through_gateway


def assert_no_more_open(config, whole):
    assert rights(config) <= rights(whole)
    assert (config.tenants.keys(), config.analysts.keys()) == (whole.tenants.keys(), whole.analysts.keys())
    assert (config.active, config.policy, config.folder) == (whole.active, whole.policy, whole.folder)
    assert config.keys == whole.keys


def cuts_of(text):
    line_ends = [match.end() for match in re.finditer(b"\n", text)]
    return [text[:end] for end in [0, *line_ends, *random.Random(0).sample(range(len(text)), 200)]]


def after(watch, path, contents):
    path.write_bytes(contents)
    watch.refresh()
    return watch.config


@pytest.fixture
def lived_in(path):
    list(life_of(path))
    return path


@pytest.mark.slow
@pytest.mark.parametrize("is_restored_between", [True, False])
def test_no_cut_gives_anybody_a_right(lived_in, is_restored_between):
    text = lived_in.read_bytes()
    watch = ConfigWatch(lived_in)
    whole = watch.config
    for cut in cuts_of(text):
        assert_no_more_open(after(watch, lived_in, cut), whole)
        assert watch.problem or cut.rstrip() == text.rstrip()
        if is_restored_between:
            assert (after(watch, lived_in, text), watch.problem) == (whole, None)
    assert (after(watch, lived_in, text), watch.problem) == (whole, None)


def test_a_table_that_is_cut_gives_no_api_key_or_key_a_right_at_start_up(lived_in):
    whole = KeyConfig.load(lived_in)
    loaded = []
    for cut in cuts_of(lived_in.read_bytes()):
        with suppress(ConfigError):
            loaded.append(KeyConfig.parse(cut.decode(), lived_in))
    assert len(loaded) > 10
    for config in loaded:
        assert api_key_rights(config) <= api_key_rights(whole)
        assert marking_rights(config) <= marking_rights(whole)


@pytest.mark.slow
def test_every_command_is_followed_and_no_older_copy_gives_a_right(path):
    watch = ConfigWatch(path)
    copies = [path.read_bytes()]
    for _ in life_of(path):
        assert watch.refresh()
        assert (watch.config, watch.problem) == (KeyConfig.load(path), None)
        copies.append(path.read_bytes())
    whole, text = watch.config, copies.pop()
    for copy in [*copies, *reversed(copies), *random.Random(0).choices(copies, k=60)]:
        assert_no_more_open(after(watch, path, copy), whole)
        assert "older copy" in watch.problem
    assert (after(watch, path, text), watch.problem) == (whole, None)


def test_who_is_missing_is_revoked_until_the_file_is_back(lived_in):
    text = lived_in.read_bytes()
    watch = ConfigWatch(lived_in)
    config = after(watch, lived_in, text[: text.index(b"[tenants.last]")])
    assert config.tenants["last"].revoked and not config.tenants["acme"].revoked
    assert "tenant last is missing" in watch.problem
    assert after(watch, lived_in, b"not TOML").tenants["last"].revoked
    assert not after(watch, lived_in, text).tenants["last"].revoked


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: text.index(b"[tenants.last]")],
        lambda text: text[:-20],
        lambda text: text.replace(b"active = [", b'active = ["absent", '),
        lambda text: text.replace(b"format = 1", b"format = = 1"),
        lambda text: text + "# ż".encode()[:-1],
    ],
)
def test_revocations_and_retirements_in_a_damaged_file_apply_and_last(lived_in, damage):
    watch = ConfigWatch(lived_in)
    earlier, active = lived_in.read_bytes(), watch.config.active[0]
    revoke(lived_in, "analysts", "ada")
    retire_key(lived_in, active, force=True)
    for contents in (damage(lived_in.read_bytes()), earlier):
        config = after(watch, lived_in, contents)
        assert config.analysts["ada"].revoked and not config.tenants["acme"].revoked
        assert config.keys[active].retired and active not in config.active
        assert watch.problem


def test_a_copy_from_before_a_retirement_leaves_the_later_key_marking(path):
    watch = ConfigWatch(path)
    add_keys(path, key=NewKey("second"), activate=False)
    earlier = path.read_bytes()
    path.write_bytes(earlier.replace(b'active = "first"', b'active = "second"'))
    retire_key(path, "first")
    watch.refresh()
    assert Keyring.select(after(watch, path, earlier)).choose() == "second"
    assert "key first was retired" in watch.problem


def test_a_revoked_tenant_of_the_gateway_comes_back_only_by_renewal(path):
    path.write_text(path.read_text() + "[tenants.acme]\napi_key_sha256 = []\n")
    earlier = path.read_bytes()
    watch = ConfigWatch(path)
    assert not watch.config.tenants["acme"].revoked
    revoke(path, "tenants", "acme")
    watch.refresh()
    assert after(watch, path, earlier).tenants["acme"].revoked
    renew(path, "tenants", "acme", keep_old=False)
    watch.refresh()
    assert not watch.config.tenants["acme"].revoked and watch.problem is None


@pytest.mark.parametrize("change", [lambda file: file.unlink(), lambda file: file.write_text(SECRET)])
def test_a_key_outlasts_its_secret_file_and_a_replaced_api_key_stays_ended(path, tmp_path, change):
    file = tmp_path / "secret"
    rotate(path, "second", secret_file=file)
    add_analyst(path, "ada", 10)
    watch = ConfigWatch(path)
    keys, secret, earlier = watch.config.keys, file.read_text(), path.read_bytes()
    renew(path, "analysts", "ada", keep_old=False)
    change(file)
    assert watch.refresh() and "second" in watch.problem
    assert watch.config.keys == keys and not api_key_rights(watch.config)
    file.write_text(secret)
    assert not api_key_rights(after(watch, path, earlier))


def test_commands_go_on_working_after_an_old_key_is_deleted(path):
    rotate(path, "second")
    watch = ConfigWatch(path)
    text = path.read_bytes()
    after(watch, path, text[: text.index(b"[keys.first]")] + text[text.index(b"[keys.second]") :])
    rotate(path, "third")
    api_key = add_analyst(path, "ada", 10)
    watch.refresh()
    assert (list(watch.config.keys), watch.config.active) == (["first", "second", "third"], ["third"])
    assert api_key_rights(watch.config) == {(("ada", 10), digest_of(api_key))}
    assert "key first is missing" in watch.problem


@pytest.mark.parametrize(
    ("before", "ending", "in_force"),
    [(0.7, "", 0.7), (0.1, "", 0.4), (0.7, "[floor]\ntemperature = 0.2\n", 0.2)],
)
def test_a_floor_is_lowered_by_writing_it_and_not_by_losing_it(path, before, ending, in_force):
    text = path.read_text()
    path.write_text(f"{text}[floor]\ntemperature = {before}\n")
    watch = ConfigWatch(path)
    assert after(watch, path, (text + ending).encode()).floor.temperature == in_force
    assert bool(watch.problem) == (in_force == before)


@pytest.mark.parametrize("ending", ["", "broken"])
def test_unchanged_bytes_are_not_parsed_again(lived_in, ending, monkeypatch):
    watch = ConfigWatch(lived_in)
    config = watch.config
    assert after(watch, lived_in, lived_in.read_bytes() + b"# a comment\n" + ending.encode()) is config
    problem = watch.problem
    monkeypatch.delattr("tomllib.loads")
    assert not watch.refresh()
    assert watch.config is config and watch.problem == problem


def test_a_file_that_is_gone_leaves_the_config_in_force(lived_in):
    watch = ConfigWatch(lived_in)
    config = watch.config
    lived_in.unlink()
    assert watch.refresh() and watch.config is config and "no key config" in watch.problem
