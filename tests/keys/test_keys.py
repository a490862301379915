import json
import os
import resource
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from dipmark_vllm import Detector
from dipmark_vllm.errors import ConfigError, TokenizerError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.edits import NewKey, activate_key, add_keys, create_config, retire_key
from dipmark_vllm.keys.holders import add_tenant
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.tokenizers.fingerprint import fingerprint
from dipmark_vllm.keys.tokenizers.loading import key_tokenizers, load_tokenizer
from tests.keys.tiny import tiny_tokenizer
from tests.support import MODEL, SECRET, dipmark


@pytest.fixture
def large(tmp_path):
    return tiny_tokenizer(tmp_path / "large.json", "a", "b", "c")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def rotate(path, tokenizer=None, key_id=None, **fields):
    return add_keys(path, tokenizer, NewKey(key_id, **fields), activate=True)


class TestKeygen:
    @pytest.mark.slow
    def test_makes_a_private_config_that_needs_no_hub(self, tmp_path):
        done = dipmark("keygen", "--tokenizer", MODEL, cwd=tmp_path, umask=0)
        assert done.returncode == 0, done.stderr
        config = KeyConfig.load(tmp_path / "dipmark.toml")
        key = config.keys[config.active[0]]
        assert mode(tmp_path / "dipmark.toml") == 0o600
        assert key.watermark.secret.hex() not in done.stdout + done.stderr
        assert key.tokenizer.startswith("tokenizers/")
        saved = Tokenizer.from_file(str(tmp_path / key.tokenizer))
        assert fingerprint(saved) == key.tokenizer_fingerprint == fingerprint(load_tokenizer(MODEL))

    @pytest.mark.slow
    def test_prefers_the_option_to_the_variable(self, tmp_path, small, monkeypatch):
        monkeypatch.setenv("DIPMARK_CONFIG", str(tmp_path / "variable.toml"))
        dipmark("keygen", "--tokenizer", small, "--config", "option.toml", "--scheme", "paper", cwd=tmp_path)
        assert [file.name for file in tmp_path.glob("*.toml")] == ["option.toml"]
        assert "alpha = 0.45\ngamma = 0.5" in (tmp_path / "option.toml").read_text()
        dipmark("keygen", "--tokenizer", small, "--policy", "required", cwd=tmp_path)
        assert KeyConfig.load().policy == "required"

    def test_never_overwrites(self, path, small):
        before = path.read_bytes()
        with pytest.raises(ConfigError, match="keys rotate"):
            create_config(path, small)
        with pytest.raises(ConfigError, match="never overwritten"):
            rotate(path, key_id="first")
        assert path.read_bytes() == before

    def test_of_several_at_once_one_wins(self, tmp_path, small):
        with ThreadPoolExecutor(6) as pool:
            tries = [pool.submit(create_config, tmp_path / "dipmark.toml", small) for _ in range(6)]
        assert [each.result() for each in tries if not each.exception()] == [
            KeyConfig.load(tmp_path / "dipmark.toml")
        ]

    def test_writes_nothing_for_a_bad_tokenizer(self, tmp_path):
        (tmp_path / "bad.json").write_text("{}")
        with pytest.raises(TokenizerError):
            create_config(tmp_path / "keys" / "dipmark.toml", str(tmp_path / "bad.json"))
        assert not (tmp_path / "keys").exists()

    def test_makes_a_folder_that_can_be_moved(self, path, small, tmp_path):
        os.remove(small)
        moved = path.parent.rename(tmp_path / "moved")
        assert key_tokenizers(KeyConfig.load(moved / path.name))["first"].encode("b a").ids == [2, 1]


class TestRotation:
    def test_keeps_old_keys_and_their_settings(self, path):
        path.write_text(path.read_text().replace("window = 3", "window = 5"))
        first = KeyConfig.load(path).keys["first"]
        added = rotate(path) + rotate(path)
        config = KeyConfig.load(path)
        assert list(config.keys) == ["first", *added]
        assert config.active == added[1:]
        assert config.keys["first"] == first
        assert len({key.watermark.secret for key in config.keys.values()}) == 3
        assert {(key.window, key.tokenizer) for key in config.keys.values()} == {(5, first.tokenizer)}

    def test_in_two_steps(self, path):
        [added] = add_keys(path, activate=False)
        assert KeyConfig.load(path).active == ["first"]
        activate_key(path, added)
        retire_key(path, "first")
        config = KeyConfig.load(path)
        assert (config.active, config.keys["first"].retired) == ([added], True)
        with pytest.raises(ConfigError, match="retired"):
            activate_key(path, "first")

    def test_leaves_old_text_detectable_under_its_own_key(self, tmp_path, marked_ids):
        path = tmp_path / "dipmark.toml"
        old = create_config(
            path, tiny_tokenizer(tmp_path / "words.json", *map(str, range(1000))), NewKey("old")
        )
        text = marked_ids(old.keys["old"].watermark)
        rotate(path, key_id="new")
        retire_key(path, "old")
        texts = [text, marked_ids(KeyConfig.load(path).keys["new"].watermark)]
        found = [(r.verdict, r.key_id, r.key_retired) for r in Detector.from_config(path).detect_many(texts)]
        assert found == [("watermarked", "old", True), ("watermarked", "new", False)]

    def test_with_several_models(self, path, small, large):
        rotate(path, large, "large")
        assert KeyConfig.load(path).active == ["first", "large"]
        rotate(path, small, "small")
        assert KeyConfig.load(path).active == ["small", "large"]
        with pytest.raises(ConfigError, match="need --tokenizer"):
            rotate(path, key_id="both")
        added = rotate(path)
        config = KeyConfig.load(path)
        assert config.active == added
        assert [key_tokenizers(config)[key_id].get_vocab_size() for key_id in added] == [3, 4]
        assert len(list(path.parent.glob("tokenizers/*"))) == 2

    def test_retiring_an_active_key_needs_force(self, path, large):
        rotate(path, large, "large")
        with pytest.raises(ConfigError, match="--force"):
            retire_key(path, "first")
        retire_key(path, "first", force=True)
        assert KeyConfig.load(path).active == ["large"]
        retire_key(path, "large", force=True)
        with pytest.raises(ConfigError, match="No key is active"):
            rotate(path)
        assert rotate(path, large) == KeyConfig.load(path).active

    @pytest.mark.parametrize("change", [activate_key, retire_key])
    def test_an_unknown_id_is_refused(self, path, change):
        with pytest.raises(ConfigError, match="no key with that id"):
            change(path, "second")

    @pytest.mark.parametrize("key_id", ["", "a b", "../a", "a\n", "x" * 65])
    def test_a_bad_id_is_refused(self, key_id):
        with pytest.raises(ConfigError, match="key id"):
            NewKey(key_id)

    @pytest.mark.parametrize(
        "keys",
        [
            '[keys."v1.0"]  # third\nsecret = "{}"\ntokenizer = "small.json"\n# fourth',
            '# third\n[keys]\n"v1.0" = {{secret = "{}", tokenizer = "small.json"}}  # fourth\n',
            '# third\nkeys = {{"v1.0" = {{secret = "{}", tokenizer = "small.json"}}}}  # fourth\n',
            '# third\nkeys."v1.0".secret = "{}"\nkeys."v1.0".tokenizer = "small.json"  # fourth\n',
        ],
    )
    def test_of_a_hand_written_config_keeps_its_comments(self, tmp_path, small, keys):
        path = tmp_path / "dipmark.toml"
        text = '# first: żółć\nformat = 1\nactive = "v1.0"  # second\npolicy = "always"\n' + keys.format(
            SECRET
        )
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
        rotate(path, key_id="v1.1")
        retire_key(path, "v1.0")
        config = KeyConfig.load(path)
        assert all(f"# {word}" in path.read_text() for word in ("first: żółć", "second", "third", "fourth"))
        assert (config.active, config.policy, config.keys["v1.0"].retired) == (["v1.1"], "always", True)
        assert config.keys["v1.0"].watermark.secret.hex() == SECRET
        assert config.keys["v1.1"].tokenizer_fingerprint == fingerprint(load_tokenizer(small))

    def test_keeps_comments_inside_the_active_list(self, path, large):
        rotate(path, large, "large")
        listed = 'active = [\n  "first",  # chat\n  "large",  # code\n]'
        path.write_text(path.read_text().replace('active = ["first", "large"]', listed))
        rotate(path, large, "next")
        assert listed.replace("large", "next") in path.read_text()

    def test_through_a_link_changes_the_file_itself(self, path, tmp_path, large):
        link = tmp_path / "link.toml"
        link.symlink_to(path)
        rotate(link, large, "large")
        assert link.is_symlink()
        for name in (link, path):
            assert list(key_tokenizers(KeyConfig.load(name))) == ["first", "large"]

    @pytest.mark.parametrize(("before", "after"), [(0o600, 0o600), (0o640, 0o640), (0o644, 0o640)])
    def test_keeps_the_group_but_not_the_world(self, path, before, after):
        owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
        os.chown(path, *owner)
        path.chmod(before)
        rotate(path)
        assert (mode(path), path.stat().st_uid, path.stat().st_gid) == (after, *owner)


class TestSecretFile:
    def test_keeps_every_later_secret_out_of_the_config(self, tmp_path, small):
        path = tmp_path / "dipmark.toml"
        create_config(path, small, NewKey("first", secret_file=tmp_path / "secrets" / "first"))
        rotate(path, key_id="second")
        keys = KeyConfig.load(path).keys.values()
        assert [key.secret_file for key in keys] == ["secrets/first", "secrets/second.secret"]
        assert not any(key.watermark.secret.hex() in path.read_text() for key in keys)
        assert {mode(tmp_path / key.secret_file) for key in keys} == {0o600}

    def test_of_another_config_is_never_adopted(self, tmp_path, small):
        configs = [tmp_path / "first.toml", tmp_path / "second.toml"]
        for config in configs:
            create_config(config, small, NewKey("old", secret_file=config.with_suffix(".secret")))
            add_keys(config, key=NewKey("new"), activate=True)
        assert len({KeyConfig.load(config).keys["new"].fingerprint for config in configs}) == 2

    def test_that_exists_is_used_once(self, path, tmp_path):
        mounted = tmp_path / "mounted"
        mounted.write_text(SECRET)
        rotate(path, key_id="second", secret_file=mounted)
        assert KeyConfig.load(path).keys["second"].watermark.secret.hex() == SECRET == mounted.read_text()
        with pytest.raises(ConfigError, match="secret of key second"):
            rotate(path, secret_file=mounted)


@pytest.mark.slow
class TestAccidents:
    KILLED_AT = """
import os, signal, sys
from dipmark_vllm.cli.main import main
name = sys.argv.pop(1)
setattr(os, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
main()
"""

    @pytest.mark.parametrize("call", ["fsync", "replace"])
    def test_a_kill_leaves_the_config_whole_and_unlocked(self, path, call):
        before = path.read_bytes()
        killed = subprocess.run(
            [sys.executable, "-c", self.KILLED_AT, call, "keys", "rotate", "--config", path]
        )
        assert killed.returncode == -signal.SIGKILL
        assert path.read_bytes() == before
        assert [mode(draft) for draft in path.parent.glob(".*")] == [0o600]
        assert rotate(path) == KeyConfig.load(path).active
        assert not list(path.parent.glob(".*"))

    def test_a_write_that_runs_out_of_room_changes_nothing(self, path):
        before = path.read_bytes()
        room = len(before) + 20
        done = dipmark(
            *("keys", "rotate", "--config", path),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
            env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        )
        assert (done.returncode, done.stdout) == (2, "")
        assert f"Cannot write {path}" in done.stderr
        assert path.read_bytes() == before
        assert not list(path.parent.glob(".*"))

    def test_rotations_at_once_lose_no_key(self, path, tmp_path):
        link = tmp_path / "link.toml"
        link.symlink_to(path)
        script = "import sys, pathlib; from dipmark_vllm.keys.edits import add_keys\n"
        script += "for _ in range(10): print(*add_keys(pathlib.Path(sys.argv[1]), activate=True))"
        writers = [
            subprocess.Popen([sys.executable, "-c", script, name], stdout=subprocess.PIPE, text=True)
            for name in (path, link, path)
        ]
        added = [key_id for writer in writers for key_id in writer.communicate()[0].split()]
        assert len(added) == 30
        assert sorted(KeyConfig.load(path).keys) == sorted(["first", *added])


@pytest.mark.slow
def test_keys_record_when_they_were_activated_and_retired(path):
    (second,) = add_keys(path, activate=False)
    assert KeyConfig.load(path).keys[second].activated_at is None
    activate_key(path, second)
    retire_key(path, "first")
    keys = KeyConfig.load(path).keys
    assert keys["first"].activated_at <= keys[second].activated_at <= keys["first"].retired_at
    assert keys[second].retired_at is None


def test_a_tenant_has_its_own_key_through_rotations_and_only_a_digest_is_stored(path, run):
    status, out, _ = run("tenants", "add", "acme", "--policy", "required", "--config", path)
    assert status == 0 and out.strip() not in path.read_text()
    before = Keyring.select(KeyConfig.load(path))
    add_keys(path, activate=True)
    after = Keyring.select(KeyConfig.load(path))
    assert len({*before.active.values(), *after.active.values()}) == 4
    assert after.policy_of("acme") == "required" and after.keys[after.choose(tenant="acme")].tenant == "acme"
    for named, tenant in ((after.active[None], "acme"), (after.active["acme"], None)):
        with pytest.raises(ConfigError, match="not the id of a key"):
            after.choose(named, tenant)


class TestATenantThatLeavesTheSharedKey:
    @pytest.fixture
    def sharing(self, path):
        add_tenant(path, "acme", None, own_key=False)
        return Keyring.select(KeyConfig.load(path))

    def test_keeps_it_until_its_own_is_active(self, path, sharing):
        def choices(before):
            """Just after the config is read, and once its keys are fitted."""
            config = KeyConfig.load(path)
            return [
                keyring.choose(tenant="acme") for keyring in (before.under(config), Keyring.select(config))
            ]

        add_keys(path, key=NewKey("own", tenant="acme"), activate=False)
        assert choices(sharing) == ["first", "first"]
        waiting = Keyring.select(KeyConfig.load(path))
        assert [waiting.choose(named, "acme") for named in ("first", "own")] == ["first", "own"]
        activate_key(path, "own")
        assert choices(waiting) == ["first", "own"]

    def test_keeps_it_until_every_engine_holds_its_own(self, path, sharing):
        rotate(path, key_id="own", tenant="acme")
        wanted = Keyring.select(KeyConfig.load(path))
        held = [key.draw_fingerprint for key in wanted.keys.values()]
        assert wanted.limited_to(held[:1], sharing).choose(tenant="acme") == "first"
        assert wanted.limited_to(held, sharing).choose(tenant="acme") == "own"

    def test_never_goes_back_to_it(self, path, sharing):
        add_keys(path, key=NewKey("own", tenant="acme"), activate=False)
        activate_key(path, "own")
        retire_key(path, "own", force=True)
        add_keys(path, key=NewKey("next", tenant="acme"), activate=False)
        with pytest.raises(ConfigError, match="No key of tenant acme is active"):
            Keyring.select(KeyConfig.load(path)).choose(tenant="acme")


def test_a_new_key_waits_for_every_engine_and_a_retired_one_does_not(path):
    before = Keyring.select(KeyConfig.load(path))
    held = [before.keys["first"].draw_fingerprint]
    add_keys(path, activate=True)
    assert Keyring.select(KeyConfig.load(path)).limited_to(held, before).choose() == "first"
    retire_key(path, "first")
    with pytest.raises(ConfigError, match="No key is active"):
        Keyring.select(KeyConfig.load(path)).limited_to(held, before).choose()


@pytest.mark.slow
def test_the_commands_from_rotation_to_list(path, monkeypatch):
    monkeypatch.setenv("DIPMARK_CONFIG", str(path))
    steps = [
        "rotate --id b",
        "add --id c --scheme paper",
        "activate c",
        "retire first",
        "list",
        "list --json",
    ]
    outputs = [dipmark("keys", *step.split(), check=True).stdout for step in steps]
    rows = [json.loads(line) for line in outputs[-1].splitlines()]
    assert [(row["key_id"], row["state"], row["scheme"]) for row in rows] == [
        ("first", "retired", "layered"),
        ("b", "standby", "layered"),
        ("c", "active", "paper"),
    ]
    for key in KeyConfig.load().keys.values():
        assert key.fingerprint in outputs[-2]
        assert key.watermark.secret.hex() not in "".join(outputs)
