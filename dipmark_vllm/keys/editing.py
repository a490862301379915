"""A config while it is being changed. Its comments and its layout survive.

tomlkit keeps both, but takes quadratic time over many tables. So it gets only the pieces that change.
"""

import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.config import MAX_CONFIG_BYTES, KeyConfig, RetiredReason, read_config_text
from dipmark_vllm.keys.pieces import SECTIONS, Place, split, tables_in
from dipmark_vllm.keys.storage import locked, store

_TOP = 0  # the piece above the first header


class Draft:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.folder = KeyConfig.folder_of(path)
        self.new_files: list[Path] = []  # which only this draft points to
        self._pieces = split(text)
        self._opened: dict[int, tomlkit.TOMLDocument] = {}
        self._piece_of = _piece_of_each_table(self._pieces)
        top = self._open(_TOP)
        self._inline_sections = {section for section in SECTIONS if isinstance(top.get(section), InlineTable)}

    def has(self, section: str, name: str) -> bool:
        return (section, name) in self._piece_of

    def table(self, section: str, name: str) -> Any:
        return self._open(self._piece_of[section, name])[section][name]

    def add_table(self, section: str, name: str, fields: dict[str, Any]) -> None:
        """Append `[section.name]`."""
        if section in self._inline_sections:
            self._open(_TOP)[section][name] = fields
            self._piece_of[section, name] = _TOP
            return
        last = len(self._pieces) - 1
        self._pieces[last] = f"{self._close(last).rstrip()}\n\n"
        self._pieces.append(tomlkit.dumps({section: {name: fields}}))
        self._piece_of[section, name] = last + 1

    def set_flag(self, section: str, name: str, flag: str) -> None:
        """It goes first, so that a table which is cut short loses the rest before it loses the flag."""
        index = self._piece_of[section, name]
        header, _, body = self._close(index).partition("\n")
        has_own_header = index != _TOP and tomllib.loads(header) == {section: {name: {}}}
        if has_own_header and flag not in self.table(section, name):
            self._close(index)
            self._pieces[index] = f"{header}\n{flag} = true\n{body}"
        else:
            self.table(section, name)[flag] = True

    def activate(self, replaced: Mapping[str, str | None]) -> None:
        """`replaced` maps each key that becomes active to the one whose place it takes, if any."""
        top = self._open(_TOP)
        listed = top["active"]
        ids = [listed] if isinstance(listed, str) else listed
        position = {key_id: index for index, key_id in enumerate(ids)}
        for key_id, earlier in replaced.items():
            listed = top["active"]
            if isinstance(listed, str) and not earlier:
                top["active"] = [listed, key_id]
            elif isinstance(listed, str) or not listed:
                top["active"] = key_id
            elif earlier:  # in place, as each item may have a comment
                listed[position[earlier]] = key_id
            else:
                listed.append(key_id)
            self._record_time(key_id, "activated_at")

    def retire(self, key_id: str, reason: RetiredReason | None) -> None:
        top = self._open(_TOP)
        listed = top["active"]
        if listed == key_id:
            top["active"] = []
        elif isinstance(listed, list) and key_id in listed:
            listed.remove(key_id)
        self.set_flag("keys", key_id, "retired")
        self._record_time(key_id, "retired_at")
        if reason is not None:
            self.table("keys", key_id)["retired_reason"] = reason

    def checked(self) -> KeyConfig:
        text = self._text()
        if len(text.encode()) > MAX_CONFIG_BYTES:
            raise ConfigError(
                f"This change would make {self.path} larger than {MAX_CONFIG_BYTES >> 20} MiB, which is too "
                "large to load, so nothing was changed. Move old keys to a config of their own."
            )
        return KeyConfig.parse(text, self.path)

    def commit(self) -> KeyConfig:
        """Files that the config points to must be on disk first."""
        config = self.checked()
        store(self.path, self._text())
        return config

    def _text(self) -> str:
        return "".join(map(self._close, range(len(self._pieces))))

    def _open(self, index: int) -> Any:
        if index not in self._opened:
            self._opened[index] = tomlkit.parse(self._pieces[index])
        return self._opened[index]

    def _close(self, index: int) -> str:
        """The piece's text, with the changes that were made to it."""
        if index in self._opened:
            self._pieces[index] = tomlkit.dumps(self._opened.pop(index))
        return self._pieces[index]

    def _record_time(self, key_id: str, field: str) -> None:
        """The first time stands, because the key may have marked text ever since."""
        table = self.table("keys", key_id)
        if field not in table:
            table[field] = datetime.now(UTC).replace(microsecond=0)


def _piece_of_each_table(pieces: list[str]) -> dict[Place, int]:
    """`[tenants.NAME.floor]` is a piece too, but the tenant's own fields do not go there."""
    piece_of: dict[Place, int] = {}
    for index, piece in enumerate(pieces):
        for place, table in tables_in(tomllib.loads(piece)).items():
            is_only_a_floor = table.keys() == {"floor"}
            if place not in piece_of or not is_only_a_floor:
                piece_of[place] = index
    return piece_of


@contextmanager
def drafting(path: Path, text: str) -> Iterator[Draft]:
    """A draft whose new files are removed if the block fails."""
    draft = Draft(path, text)
    try:
        yield draft
    except Exception:  # not an interrupt, which may come just after the config was replaced
        for file in draft.new_files:
            file.unlink(missing_ok=True)
        raise


@contextmanager
def editing(path: Path) -> Iterator[tuple[KeyConfig, Draft]]:
    """The config as it stands, and a draft that replaces it if the block ends well."""
    read_config_text(path)  # so that a mistyped path leaves no lock file behind
    with locked(path):
        text = read_config_text(path)
        config = KeyConfig.parse(text, path)
        with drafting(path, text) as draft:
            yield config, draft
            draft.commit()
