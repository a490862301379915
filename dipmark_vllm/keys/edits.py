"""The changes that a config's keys go through. None removes a key or alters its secret."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path

from tokenizers import Tokenizer

from dipmark_vllm.errors import ConfigError, TokenizerError
from dipmark_vllm.keys.config import (
    NAME_PATTERN,
    SCHEME_SETTINGS,
    Key,
    KeyConfig,
    Policy,
    RetiredReason,
    resolve,
)
from dipmark_vllm.keys.editing import Draft, drafting, editing
from dipmark_vllm.keys.storage import locked, share_like, store
from dipmark_vllm.keys.tokenizers.loading import Source, fingerprinter, key_tokenizer
from dipmark_vllm.keys.tokenizers.saved import SavedTokenizer
from dipmark_vllm.scheme.watermark import SchemeName, Watermark

_HEADER = """\
# Whoever holds these secrets can forge marks as well as detect them. Keep this file private.
# Back it up with tokenizers/: without a key, the text that it marked cannot be detected.
# Never change a key that has marked text. Make a new one with `dipmark keys rotate`.
format = 1
active = []
"""
_SAME_VOCABULARY = 0.98  # the share of a saved tokenizer's tokens that its repair must keep, with their ids

Seat = tuple[str, str | None]  # a tokenizer's fingerprint and a tenant, which have one active key


@dataclass(frozen=True)
class NewKey:
    """What is asked of a new key. The rest is taken from the key that it follows, or is the default."""

    key_id: str | None = None
    scheme: SchemeName | None = None
    secret_file: Path | None = None  # read if it exists, and otherwise written
    tenant: str | None = None
    detector_model: str | None = None

    def __post_init__(self) -> None:
        if self.key_id is not None:
            check_name(self.key_id, "A key id")


def check_name(name: str, what: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise ConfigError(f"{what} is 1 to 64 letters, digits, - _ or . and starts with a letter or digit.")


def create_config(
    path: str | os.PathLike[str],
    tokenizer: str | Source,
    key: NewKey | None = None,
    policy: Policy = "default-on",
) -> KeyConfig:
    """Write a config with one active key, and save the tokenizer beside it."""
    file = Path(path)
    _refuse_overwriting(file)
    saved = _fetch(tokenizer)
    with locked(file):
        _refuse_overwriting(file)
        with drafting(file, f'{_HEADER}policy = "{policy}"\n') as draft:
            key_id = _add_key(draft, key or NewKey(), saved.save(draft.folder), follows=None, tenant=None)
            draft.activate({key_id: None})
            return draft.commit()


def add_keys(
    path: Path, tokenizer: str | Source | None = None, key: NewKey | None = None, *, activate: bool
) -> list[str]:
    """Add a key for `tokenizer`, or else one for each active key. Returns the new ids."""
    saved = None if tokenizer is None else _fetch(tokenizer)
    with editing(path) as (config, draft):
        return add_keys_to(config, draft, saved, key or NewKey(), activate=activate)


def add_keys_to(
    config: KeyConfig, draft: Draft, saved: SavedTokenizer | None, key: NewKey, *, activate: bool
) -> list[str]:
    if key.tenant is not None and not draft.has("tenants", key.tenant):
        raise ConfigError("There is no tenant of that name. `dipmark tenants list` shows them.")
    active = _by_seat(config, config.active)
    seats = _seats_to_fill(list(active), saved, key.tenant)
    if len(seats) > 1 and (key.key_id or key.secret_file):
        raise ConfigError(
            "Several keys are active, so --id and --secret-file need --tokenizer or --tenant. "
            "Without them, each active key gets a successor with an id of its own."
        )
    save_copy = cache(lambda name: _fetch(Source(name, config.folder)).save(config.folder))
    replaced = {}
    for seat in seats:
        digest, tenant = seat
        follows = config.keys[active.get(seat) or _nearest_key(config, active, digest)]
        if saved is not None:
            tokenizer_fields = saved.save(config.folder)
        elif follows.tokenizer_fingerprint is None:
            tokenizer_fields = save_copy(follows.tokenizer)
        else:
            tokenizer_fields = {"tokenizer": follows.tokenizer, "tokenizer_fingerprint": digest}
        replaced[_add_key(draft, key, tokenizer_fields, follows, tenant)] = active.get(seat)
    if activate:
        draft.activate(replaced)
    elif key.tenant in config.tenants.keys() - {each.tenant for each in config.keys.values()}:
        # Without this, it would look like a tenant whose key was taken away.
        draft.table("tenants", str(key.tenant))["shared_key"] = True
    return list(replaced)


def activate_key(path: Path, key_id: str) -> None:
    """Make `key_id` the key that marks new text for its tokenizer and its tenant."""
    with editing(path) as (config, draft):
        _require_key(config, key_id)
        if config.keys[key_id].retired:
            raise ConfigError(f"Key {key_id} is retired, so it cannot mark new text.")
        (seat,) = _by_seat(config, [key_id])
        draft.activate({key_id: _by_seat(config, config.active).get(seat)})


def activate_new_keys(path: Path) -> list[str]:
    """Activate the last key of each tokenizer and tenant, if it was never active. Returns their ids."""
    with editing(path) as (config, draft):
        active, states = _by_seat(config, config.active), config.states()
        last = _by_seat(config, [key_id for key_id, state in states.items() if state != "retired"])
        replaced = {
            key_id: active.get(seat)
            for seat, key_id in last.items()
            if states[key_id] == "standby" and config.keys[key_id].activated_at is None
        }
        if not replaced:
            raise ConfigError("No new key is on standby. `dipmark keys add` makes them.")
        draft.activate(replaced)
    return list(replaced)


def retire_key(path: Path, *key_ids: str, reason: RetiredReason | None = None, force: bool = False) -> None:
    """Leave these keys able to detect only. An active one needs `force`. A retired one takes the `reason`."""
    with editing(path) as (config, draft):
        for key_id in key_ids:
            _require_key(config, key_id)
            if key_id in config.active and not force:
                raise ConfigError(
                    f"Key {key_id} is active, and its model cannot be served without a key. "
                    "Run `dipmark keys rotate` first, or pass --force if that model is no longer served."
                )
            if reason == "routine" and config.keys[key_id].retired_reason == "leaked":
                raise ConfigError(f"Key {key_id} was retired because it leaked, and that reason stands.")
            draft.retire(key_id, reason)


def replaced_keys(config: KeyConfig) -> list[str]:
    """Those that were once active, and are now on standby."""
    on_standby = (key_id for key_id, state in config.states().items() if state == "standby")
    return [key_id for key_id in on_standby if config.keys[key_id].activated_at is not None]


def repair_keys(path: Path, tokenizer: str | Source) -> list[str]:
    """Point every key that has this model's vocabulary to a fresh copy of its tokenizer. Returns their ids.

    The mark is on the ids that the model wrote, so the right splitting rule also finds it in older text.
    """
    saved = _fetch(tokenizer)
    with editing(path) as (config, draft):
        repaired = _keys_with_vocabulary(config, saved.tokenizer)
        if not repaired:
            raise ConfigError(f"No key was made for the vocabulary of {saved.name}, so none was changed.")
        fields = saved.save(config.folder)
        for key_id in repaired:
            draft.table("keys", key_id).update(fields)
    return repaired


def _fetch(tokenizer: str | Source) -> SavedTokenizer:
    """Call it outside the lock where possible, since it may download."""
    return SavedTokenizer.of(Source(tokenizer) if isinstance(tokenizer, str) else tokenizer)


def _keys_with_vocabulary(config: KeyConfig, tokenizer: Tokenizer) -> list[str]:
    named = {key_id: (key.tokenizer, key.tokenizer_fingerprint) for key_id, key in config.keys.items()}
    one_key_each = {identity: key_id for key_id, identity in named.items()}
    fits = {identity: _has_vocabulary(config, key_id, tokenizer) for identity, key_id in one_key_each.items()}
    return [key_id for key_id, identity in named.items() if fits[identity]]


def _has_vocabulary(config: KeyConfig, key_id: str, tokenizer: Tokenizer) -> bool:
    try:
        own = key_tokenizer(config, key_id).get_vocab(with_added_tokens=False).items()
    except TokenizerError:
        return False  # an old key's tokenizer may be gone, which must not block the others' repair
    theirs = tokenizer.get_vocab(with_added_tokens=False).items()
    return len(own & theirs) >= _SAME_VOCABULARY * max(len(own), len(theirs))


def _by_seat(config: KeyConfig, key_ids: Iterable[str]) -> dict[Seat, str]:
    keys = {key_id: config.keys[key_id] for key_id in key_ids}
    fingerprint_of = fingerprinter(config.folder)
    return {(fingerprint_of(key), key.tenant): key_id for key_id, key in keys.items()}


def _seats_to_fill(taken: list[Seat], saved: SavedTokenizer | None, tenant: str | None) -> list[Seat]:
    if saved is not None:
        return [(saved.fingerprint, tenant)]
    if not taken:
        raise ConfigError("No key is active, so name the model with --tokenizer.")
    if tenant is None:
        return taken
    return list(dict.fromkeys((digest, tenant) for digest, _ in taken))


def _nearest_key(config: KeyConfig, active: dict[Seat, str], model: str) -> str:
    """The key whose settings a new one takes if it replaces none: one of its model's, else the newest."""
    same_model = [key_id for (digest, _), key_id in active.items() if digest == model]
    return [*config.keys, *config.active, *same_model][-1]


def _add_key(
    draft: Draft, key: NewKey, tokenizer_fields: dict[str, str], follows: Key | None, tenant: str | None
) -> str:
    key_id = key.key_id or next(each for each in _dated_ids(tenant) if not draft.has("keys", each))
    if draft.has("keys", key_id):
        raise ConfigError(f"There is already a key {key_id}, and a key is never overwritten.")
    template = follows or Watermark
    scheme = key.scheme or template.scheme
    # `tokenizer` is required and goes last, so that a table which is cut short does not load.
    fields = {
        "tenant": tenant,
        **_secret_field(draft, key.secret_file, key_id, follows),
        "scheme": scheme,
        **{name: getattr(template, name) for name in SCHEME_SETTINGS[scheme]},
        "detector_model": key.detector_model or _inherited_model(follows, tokenizer_fields),
        "tokenizer_fingerprint": tokenizer_fields["tokenizer_fingerprint"],
        "tokenizer": tokenizer_fields["tokenizer"],
    }
    draft.add_table("keys", key_id, {name: value for name, value in fields.items() if value is not None})
    if key.secret_file is not None:
        _require_own_secret(draft.checked(), key_id)
    return key_id


def _inherited_model(follows: Key | None, tokenizer_fields: dict[str, str]) -> str | None:
    if follows is None:
        return None
    is_same_tokenizer = follows.tokenizer_fingerprint in (None, tokenizer_fields["tokenizer_fingerprint"])
    return follows.detector_model if is_same_tokenizer else None


def _secret_field(draft: Draft, named: Path | None, key_id: str, follows: Key | None) -> dict[str, str]:
    # A config that keeps its secrets outside may well be public, so it must not gain one.
    sibling = resolve(follows.secret_file, draft.folder) if follows and follows.secret_file else None
    if named is not None:
        file = Path(os.path.abspath(named.expanduser()))
        if os.path.realpath(file) == os.path.realpath(draft.path):
            raise ConfigError("The secret file cannot be the key config itself.")
        if not file.exists():
            _write_secret(draft, file)
            _share_like(sibling, file)
    elif sibling is not None:
        file = _claim_secret_file(Path(os.path.abspath(sibling.parent)), key_id)
        _write_secret(draft, file)
        _share_like(sibling, file)
    else:
        return {"secret": secrets.token_hex(16)}
    is_inside = file.is_relative_to(draft.folder)
    return {"secret_file": (file.relative_to(draft.folder) if is_inside else file).as_posix()}


def _claim_secret_file(folder: Path, key_id: str) -> Path:
    """A file that nobody named is never adopted: it may hold another config's secret."""
    for number in count(1):
        file = folder / (f"{key_id}.secret" if number == 1 else f"{key_id}.{number}.secret")
        try:
            file.touch(0o600, exist_ok=False)  # claims the name, as the other config has another lock
        except FileExistsError:
            continue
        break
    return file


def _write_secret(draft: Draft, file: Path) -> None:
    draft.new_files.append(file)
    store(file, secrets.token_hex(16) + "\n")


def _share_like(sibling: Path | None, file: Path) -> None:
    if sibling is not None:
        share_like(sibling, file)


def _require_own_secret(config: KeyConfig, key_id: str) -> None:
    for other, key in config.keys.items():
        if other != key_id and key.watermark.secret == config.keys[key_id].watermark.secret:
            raise ConfigError(f"The secret file holds the secret of key {other}. A new key needs its own.")


def _refuse_overwriting(path: Path) -> None:
    is_empty_file = path.is_file() and path.stat().st_size == 0
    if os.path.exists(path) and not is_empty_file:
        hint = "`dipmark keys rotate` adds a key to it" if path.is_file() else "--config must name a file"
        raise ConfigError(f"{path} already exists, and is never overwritten: {hint}.")


def _require_key(config: KeyConfig, key_id: str) -> None:
    if key_id not in config.keys:
        raise ConfigError("There is no key with that id. `dipmark keys list` shows them.")


def _dated_ids(tenant: str | None) -> Iterator[str]:
    month = f"{datetime.now(UTC):%Y-%m}"
    first = month if tenant is None else f"{tenant[:48]}-{month}"
    yield first
    yield from (f"{first}_{number}" for number in count(2))  # a hyphen would read as a day
