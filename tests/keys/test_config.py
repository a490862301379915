import pickle
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.config import KeyConfig
from tests.support import MODEL, SECRET, write_config

TEXT = f"""\
format = 1
active = "main"  # zażółć

[keys.main]
secret = "{SECRET}"
tokenizer = "{MODEL}"
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dipmark.toml"


def refusal(path):
    """The message, once it is known that no trace of the error holds a part of the secret."""
    with pytest.raises(ConfigError) as caught:
        KeyConfig.load(path)
    shown = "".join(traceback.format_exception(caught.value)).lower()
    assert not any(SECRET[start : start + 12] in shown for start in range(21))
    return str(caught.value)


def test_defaults_are_those_of_format_1(config_file):
    config = KeyConfig.load(config_file)
    mark = config.keys["main"].watermark
    assert (config.active, config.policy, config.threshold) == (["main"], "default-on", 1e-4)
    assert (mark.scheme, mark.window, mark.layers, mark.alpha, mark.gamma) == ("layered", 3, 32, 0.45, 0.5)
    assert mark.secret == bytes.fromhex(SECRET)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_saved_on_windows_loads(path, encoding, newline):
    path.write_text(TEXT, encoding=encoding, newline=newline)
    assert KeyConfig.load(path) == KeyConfig.parse(TEXT, path)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1250"])
def test_another_encoding_is_named(path, encoding):
    path.write_text(TEXT, encoding=encoding)
    assert "UTF-8" in refusal(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("window", value) for value in (0, 9, 3.0, "3", True)],
        *[("layers", value) for value in (0, 33)],
        *[("alpha", value) for value in (0.0, 0.51, float("nan"))],
        *[("gamma", value) for value in (0.0, 1.0, float("nan"))],
        *[("secret", value) for value in (SECRET[1:], SECRET + "0", SECRET[1:] + "g", SECRET + "\n", 5)],
        *[(field, SECRET) for field in ("scheme", "window", "retired", "tokenizer_fingerprint", "secrett")],
        ("tokenizer", ""),
        ("retired", "false"),
    ],
)
def test_a_bad_key_field_is_named(path, field, value):
    assert f"keys.main.{field}: " in refusal(write_config(path, {"main": {field: value}}))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("format", value) for value in (2, "1")],
        *[("threshold", value) for value in (0.0, 1.0, float("nan"))],
        *[("active", value) for value in ("other", ["main", "other"], 7, SECRET, SECRET[1:])],
        ("policy", "on"),
        ("polcy", "always"),
        ("secret", SECRET),
    ],
)
def test_a_bad_top_level_field_is_named(path, field, value):
    assert f"{field}: " in refusal(write_config(path, **{field: value}))


@pytest.mark.parametrize(
    "fields", [{"window": 1, "layers": 1, "gamma": 0.001}, {"window": 8, "layers": 32, "alpha": 0.5}]
)
def test_the_ends_of_each_range_are_allowed(path, fields):
    key = KeyConfig.load(write_config(path, {"main": fields})).keys["main"]
    assert {name: getattr(key.watermark, name) for name in fields} == fields


def test_a_retired_key_cannot_be_active(path):
    assert "main is retired" in refusal(write_config(path, {"main": {"retired": True}}))


def test_one_key_is_active_per_tokenizer(path):
    assert "same tokenizer" in refusal(write_config(path, {"a": {}, "b": {}}, active=["a", "b"]))
    write_config(path, {"a": {}, "b": {"tokenizer": "openai-community/gpt2"}}, active=["a", "b"])
    assert KeyConfig.load(path).active == ["a", "b"]


def test_a_setting_typed_at_the_end_of_the_file_is_explained(path):
    path.write_text(TEXT + 'policy = "always"\n')
    assert "above the first [keys" in refusal(path)


@given(st.data())
def test_no_typo_echoes_the_secret(tmp_path_factory, data):
    line = TEXT.index("secret")
    start = data.draw(st.integers(line - 3, line + 46))
    typed = data.draw(st.text("\"'=[]{}.,# \n\\g", max_size=2))
    path = tmp_path_factory.getbasetemp() / "typo.toml"
    path.write_text(TEXT[:start] + typed + TEXT[start + data.draw(st.integers(0, 10)) :])
    try:
        assert KeyConfig.load(path).keys["main"].watermark.secret.hex() == SECRET
    except ConfigError:
        refusal(path)


def test_a_loaded_config_does_not_show_its_secret(config_file):
    config = KeyConfig.load(config_file)
    shown = [
        config,
        repr(config),
        config.model_dump(),
        config.model_dump_json(),
        config.keys["main"].watermark,
    ]
    assert SECRET not in str(shown)
    assert repr(bytes.fromhex(SECRET)) not in str(shown)


def test_a_config_survives_the_trip_to_a_worker(config_file):
    config = KeyConfig.load(config_file)
    assert pickle.loads(pickle.dumps(config)) == config


def test_the_key_fingerprint_covers_what_detection_depends_on(path):
    def of(**fields):
        return KeyConfig.load(write_config(path, {"main": fields})).keys["main"].fingerprint

    differing = [{}, {"secret": SECRET[::-1]}, {"window": 4}, {"layers": 16}, {"scheme": "paper"}]
    assert len({of(**fields) for fields in [*differing, {"scheme": "paper", "gamma": 0.25}]}) == 6
    assert of(secret=SECRET.upper()) == of(alpha=0.3) == of()


class TestSecretFile:
    @pytest.fixture(autouse=True)
    def config(self, path):
        path.write_text(TEXT.replace(f'secret = "{SECRET}"', 'secret_file = "main.secret"'))

    @pytest.mark.parametrize("content", [SECRET, SECRET + "\n", f"\ufeff{SECRET.upper()}\r\n"])
    def test_is_read_from_beside_the_config(self, path, content):
        path.with_name("main.secret").write_bytes(content.encode())
        assert KeyConfig.load(path).keys["main"].watermark.secret == bytes.fromhex(SECRET)

    def test_that_is_missing_is_named(self, path):
        assert "main.secret: No such file" in refusal(path)

    @pytest.mark.parametrize("content", ["", SECRET[2:], f"secret = {SECRET}"])
    def test_that_holds_something_else_is_named(self, path, content):
        path.with_name("main.secret").write_text(content)
        assert "main.secret must hold 32 hexadecimal digits" in refusal(path)

    def test_excludes_secret(self, path):
        assert "not both" in refusal(write_config(path, {"main": {"secret_file": "main.secret"}}))

    def test_set_to_the_secret_itself_is_not_echoed(self, path):
        path.write_text(TEXT.replace("secret =", "secret_file ="))
        assert "secret_file" in refusal(path)

    def test_is_found_through_a_link_to_the_config(self, path, tmp_path_factory):
        path.with_name("main.secret").write_text(SECRET)
        link = tmp_path_factory.mktemp("elsewhere") / "link.toml"
        link.symlink_to(path)
        assert KeyConfig.load(link) == KeyConfig.load(path)


def test_paths_start_at_the_mount_point_under_kubernetes(tmp_path):
    (tmp_path / "..2027_01_02").mkdir()
    write_config(tmp_path / "..2027_01_02" / "dipmark.toml")
    (tmp_path / "..data").symlink_to("..2027_01_02")
    (tmp_path / "dipmark.toml").symlink_to("..data/dipmark.toml")
    assert KeyConfig.load(tmp_path / "dipmark.toml").folder == tmp_path


def test_the_variable_names_the_config_unless_a_path_does(config_file, monkeypatch):
    assert "DIPMARK_CONFIG" in refusal(None)
    monkeypatch.setenv("DIPMARK_CONFIG", str(config_file))
    assert KeyConfig.load().active == ["main"]
    assert "dipmark keygen" in refusal(config_file.with_name("missing.toml"))


def test_what_is_no_config_is_refused(path):
    assert "Is a directory" in refusal(path.parent)
    path.write_text("#" * (17 << 20))
    assert "16 MiB" in refusal(path)
    path.write_text("a = " + "[" * 5000)
    assert "TOML" in refusal(path)
