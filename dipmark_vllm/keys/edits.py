"""The changes that a key config goes through. None removes a key or alters what it detects."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.config import KEY_ID_PATTERN, Key, KeyConfig, Policy, read_config_text
from dipmark_vllm.keys.storage import locked, share_like, write_atomically
from dipmark_vllm.keys.tokenizers import fingerprint, key_fingerprints, load_tokenizer
from dipmark_vllm.scheme.watermark import SchemeName, Watermark

_HEADER = """\
# Whoever holds these secrets can forge marks as well as detect them. Keep this file private.
# Back it up with tokenizers/: without a key, the text that it marked cannot be detected.
# Never change a key that has marked text. Make a new one with `dipmark keys rotate`.
format = 1
active = []
"""
_SETTINGS = {"layered": ("window", "layers"), "paper": ("window", "alpha", "gamma")}


@dataclass(frozen=True)
class NewKey:
    """What is asked of a new key. The rest is taken from the key that it follows, or is the default."""

    key_id: str | None = None
    scheme: SchemeName | None = None
    secret_file: Path | None = None  # read if it exists, and otherwise written

    def __post_init__(self) -> None:
        if self.key_id is not None and not re.fullmatch(KEY_ID_PATTERN, self.key_id):
            raise ConfigError(
                "A key id is 1 to 64 letters, digits, - _ or . and starts with a letter or digit."
            )


def create_config(
    path: str | os.PathLike[str], tokenizer: str, key: NewKey | None = None, policy: Policy = "default-on"
) -> KeyConfig:
    """Write a config with one active key, and save `tokenizer` (a hub name or a path) beside it."""
    file = Path(path)
    _refuse_overwriting(file)
    copy = _TokenizerCopy.of(tokenizer)  # outside the lock, since it may download
    with locked(file):
        _refuse_overwriting(file)
        draft = _Draft(file, f'{_HEADER}policy = "{policy}"\n')
        draft.activate(draft.add(key or NewKey(), copy.save(draft.folder), follows=None), replaces=None)
        return draft.commit()


def add_keys(
    path: Path, tokenizer: str | None = None, key: NewKey | None = None, *, activate: bool
) -> list[str]:
    """Add a key for `tokenizer`, or else one for each active key's. Returns the new ids."""
    key = key or NewKey()
    copy = _TokenizerCopy.of(tokenizer) if tokenizer is not None else None
    with _editing(path) as (config, draft):
        active = _active_by_tokenizer(config)
        if not copy and not active:
            raise ConfigError("No key is active, so name the model with --tokenizer.")
        if not copy and len(active) > 1 and (key.key_id or key.secret_file):
            raise ConfigError("Several keys are active, so --id and --secret-file need --tokenizer.")
        for digest in [copy.fingerprint] if copy else active:
            # A new model's key follows the settings of a model that is served already.
            follows = config.keys[active.get(digest) or [*config.keys, *config.active][-1]]
            if copy or not follows.tokenizer_fingerprint:
                fields = (copy or _TokenizerCopy.of(follows.tokenizer, config.folder)).save(config.folder)
            else:
                fields = follows.model_dump(include={"tokenizer", "tokenizer_fingerprint"})
            key_id = draft.add(key, fields, follows)
            if activate:
                draft.activate(key_id, replaces=active.get(digest))
    return draft.added


def activate_key(path: Path, key_id: str) -> None:
    """Make `key_id` the key that marks new text for its tokenizer."""
    with _editing(path) as (config, draft):
        _require_key(config, key_id)
        if config.keys[key_id].retired:
            raise ConfigError(f"Key {key_id} is retired, so it cannot mark new text.")
        digest = _fingerprints(config, [key_id])[key_id]
        draft.activate(key_id, replaces=_active_by_tokenizer(config).get(digest))


def retire_key(path: Path, key_id: str, *, force: bool = False) -> None:
    """Leave `key_id` able to detect only. An active key needs `force`."""
    with _editing(path) as (config, draft):
        _require_key(config, key_id)
        if key_id in config.active and not force:
            raise ConfigError(
                f"Key {key_id} is active, and its model cannot be served without a key. "
                "Run `dipmark keys rotate` first, or pass --force if that model is no longer served."
            )
        draft.retire(key_id)


@dataclass(frozen=True)
class _TokenizerCopy:
    name: str
    fingerprint: str
    json: str

    @classmethod
    def of(cls, name: str, folder: Path = Path()) -> "_TokenizerCopy":
        if not name.strip():
            raise ConfigError("--tokenizer is empty. Give the hub name or the path of the model you serve.")
        tokenizer = load_tokenizer(name, folder)
        return cls(name, fingerprint(tokenizer), tokenizer.to_str())

    def save(self, folder: Path) -> dict[str, str]:
        """Returns the fields by which a key points to the copy."""
        label = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(self.name).name.removesuffix(".json"))[:64].strip(".-")
        ending = f"{self.fingerprint[:12]}.json"
        file = min(folder.glob(f"tokenizers/*-{ending}"), default=None)
        file = file or folder / "tokenizers" / f"{label or 'tokenizer'}-{ending}"
        write_atomically(file, self.json, mode=0o644)
        return {"tokenizer": f"tokenizers/{file.name}", "tokenizer_fingerprint": self.fingerprint}


class _Draft:
    """A config being changed, with its comments. Files that it points to are on disk before it is."""

    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.folder = KeyConfig.folder_of(path)
        self.document: Any = tomlkit.parse(text)
        self.added: list[str] = []

    def add(self, key: NewKey, tokenizer_fields: dict[str, str], follows: Key | None) -> str:
        tables = self.document.get("keys", {})
        key_id = key.key_id or next(key_id for key_id in _dated_ids() if key_id not in tables)
        if key_id in tables:
            raise ConfigError(f"There is already a key {key_id}, and a key is never overwritten.")
        template = follows or Watermark
        scheme = key.scheme or template.scheme
        settings = {name: getattr(template, name) for name in _SETTINGS[scheme]}
        fields = {**self._secret(key, key_id, follows), "scheme": scheme, **settings, **tokenizer_fields}
        if isinstance(tables, InlineTable):
            tables[key_id] = fields
        else:  # as text, because tomlkit would put a new table in the middle of dotted keys
            table = tomlkit.dumps({"keys": {key_id: fields}})
            self.document = tomlkit.parse(f"{tomlkit.dumps(self.document).rstrip()}\n\n{table}")
        self.added.append(key_id)
        return key_id

    def activate(self, key_id: str, replaces: str | None) -> None:
        listed = self.document["active"]
        if isinstance(listed, str) or not listed:
            self.document["active"] = [listed, key_id] if listed and not replaces else key_id
        elif replaces:  # in place, as each item may have a comment
            listed[listed.index(replaces)] = key_id
        else:
            listed.append(key_id)

    def retire(self, key_id: str) -> None:
        if self.document["active"] == key_id:
            self.document["active"] = []
        elif isinstance(self.document["active"], list) and key_id in self.document["active"]:
            self.document["active"].remove(key_id)
        self.document["keys"][key_id]["retired"] = True

    def commit(self) -> KeyConfig:
        text = tomlkit.dumps(self.document)
        config = KeyConfig.parse(text, self.path)
        for key_id in self.added:
            for other, key in config.keys.items():
                if other != key_id and key.watermark.secret == config.keys[key_id].watermark.secret:
                    raise ConfigError(
                        f"The secret file holds the secret of key {other}. A new key needs its own."
                    )
        write_atomically(self.path, text)
        return config

    def _secret(self, key: NewKey, key_id: str, follows: Key | None) -> dict[str, str]:
        # A config that keeps its secrets outside may well be public, so it must not gain one.
        named = follows and follows.secret_file
        sibling = self.folder / os.path.expanduser(named) if named else None
        file = key.secret_file or (sibling and sibling.with_name(f"{key_id}.secret"))
        if not file:
            return {"secret": secrets.token_hex(16)}
        file = Path(os.path.abspath(file.expanduser()))
        if os.path.realpath(file) == os.path.realpath(self.path):
            raise ConfigError("The secret file cannot be the key config itself.")
        if not file.exists():
            write_atomically(file, secrets.token_hex(16) + "\n")
            if sibling:
                share_like(sibling, file)
        inside = file.is_relative_to(self.folder)
        return {"secret_file": (file.relative_to(self.folder) if inside else file).as_posix()}


@contextmanager
def _editing(path: Path) -> Iterator[tuple[KeyConfig, _Draft]]:
    read_config_text(path)  # so that a mistyped path leaves no lock file behind
    with locked(path):
        text = read_config_text(path)
        config = KeyConfig.parse(text, path)
        draft = _Draft(path, text)
        yield config, draft
        draft.commit()


def _refuse_overwriting(path: Path) -> None:
    if os.path.exists(path) and not (path.is_file() and path.stat().st_size == 0):
        hint = "`dipmark keys rotate` adds a key to it" if path.is_file() else "--config must name a file"
        raise ConfigError(f"{path} already exists, and is never overwritten: {hint}.")


def _require_key(config: KeyConfig, key_id: str) -> None:
    if key_id not in config.keys:
        raise ConfigError("There is no key with that id. `dipmark keys list` shows them.")


def _fingerprints(config: KeyConfig, key_ids: list[str]) -> dict[str, str]:
    """Of these keys alone: an old key's tokenizer may be gone, which must not block a rotation."""
    return key_fingerprints(config.model_copy(update={"keys": {each: config.keys[each] for each in key_ids}}))


def _active_by_tokenizer(config: KeyConfig) -> dict[str, str]:
    return {digest: key_id for key_id, digest in _fingerprints(config, config.active).items()}


def _dated_ids() -> Iterator[str]:
    month = f"{datetime.now(UTC):%Y-%m}"
    yield month
    yield from (f"{month}_{number}" for number in count(2))  # a hyphen would read as a day
