"""Rotating the keys of every tenant, and recording why the old ones are retired."""

import json
import re
import shlex
from pathlib import Path

import pytest

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.edits import NewKey, activate_new_keys, add_keys, retire_key
from dipmark_vllm.keys.holders import add_tenant
from dipmark_vllm.keys.watch import ConfigWatch

KEYS_PAGE = Path(__file__).parents[2] / "docs" / "keys.md"


@pytest.fixture
def config(path):
    """Its key `first` has been replaced by `second`."""
    add_keys(path, key=NewKey("second"), activate=True)
    return path


def test_the_documented_rotation_replaces_every_tenants_key_and_spares_a_standby_one(config, run):
    for name in ("acme", "zeta"):
        add_tenant(config, name, None, own_key=True)
    add_keys(config, key=NewKey("spare", tenant="acme"), activate=False)
    before = KeyConfig.load(config)
    recipe = re.search(r"```sh\n(.*?)\n```", KEYS_PAGE.read_text("utf-8"), re.DOTALL)[1]
    for command in recipe.splitlines():
        assert run(*shlex.split(command, comments=True)[1:])[0] == 0, command
    after = KeyConfig.load(config)
    assert [after.keys[key_id].tenant for key_id in after.active] == [None, "acme", "zeta"]
    assert set(after.active) == after.keys.keys() - before.keys.keys()
    listed = map(json.loads, run("keys", "list", "--json")[1].splitlines())
    assert {row["key_id"] for row in listed if row["retired_reason"] == "routine"} == {
        "first",
        *before.active,
    }
    assert after.state_of("spare") == "standby"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("activate", "either"),
        ("activate first --new", "either"),
        ("activate --new", "No new key"),
        ("retire", "either"),
        ("retire first --replaced", "either"),
        ("retire first second", "is active"),
        ("retire first typo", "no key with that id"),
    ],
)
def test_a_mistake_changes_nothing(config, run, command, cause):
    text = config.read_text()
    status, _, err = run("keys", *command.split())
    assert status == 2 and cause in err and config.read_text() == text


def test_a_key_that_was_rolled_back_is_not_new(config, run):
    run("keys", "activate", "first")
    with pytest.raises(ConfigError, match="No new key"):
        activate_new_keys(config)


def test_a_reason_can_be_given_later_but_a_leak_stands(config):
    for given, recorded in [(None, None), ("routine", "routine"), ("leaked", "leaked"), (None, "leaked")]:
        retire_key(config, "first", reason=given)
        assert KeyConfig.load(config).keys["first"].retired_reason == recorded
    with pytest.raises(ConfigError, match="that reason stands"):
        retire_key(config, "first", reason="routine")
    config.write_text(config.read_text().replace("retired = true\n", ""))
    with pytest.raises(ConfigError, match="retired_reason needs retired = true"):
        KeyConfig.load(config)


def test_an_older_copy_does_not_make_a_leak_routine(config):
    retire_key(config, "first", reason="routine")
    older, watch = config.read_text(), ConfigWatch(config)
    retire_key(config, "first", reason="leaked")
    watch.refresh()
    config.write_text(older)
    watch.refresh()
    assert watch.config.keys["first"].retired_reason == "leaked" and "leaked" in watch.problem
