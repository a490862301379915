"""A config while it is being changed. Its comments and its layout survive."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.items import InlineTable

from dipmark_vllm.keys.config import KeyConfig, read_config_text
from dipmark_vllm.keys.storage import locked, store


class Draft:
    def __init__(self, path: Path, text: str) -> None:
        self.path = path
        self.folder = KeyConfig.folder_of(path)
        self.document: Any = tomlkit.parse(text)

    def add_table(self, section: str, name: str, fields: dict[str, Any]) -> None:
        """Append `[section.name]`."""
        if isinstance(self.document.get(section), InlineTable):
            self.document[section][name] = fields
            return
        # As text, because tomlkit would put a new table in the middle of dotted keys.
        table = tomlkit.dumps({section: {name: fields}})
        self.document = tomlkit.parse(f"{tomlkit.dumps(self.document).rstrip()}\n\n{table}")

    def activate(self, key_id: str, replaces: str | None) -> None:
        listed = self.document["active"]
        if isinstance(listed, str) and not replaces:
            self.document["active"] = [listed, key_id]
        elif isinstance(listed, str) or not listed:
            self.document["active"] = key_id
        elif replaces:  # in place, as each item may have a comment
            listed[listed.index(replaces)] = key_id
        else:
            listed.append(key_id)
        self._record_time(key_id, "activated_at")

    def retire(self, key_id: str) -> None:
        listed = self.document["active"]
        if listed == key_id:
            self.document["active"] = []
        elif isinstance(listed, list) and key_id in listed:
            listed.remove(key_id)
        self.document["keys"][key_id]["retired"] = True
        self._record_time(key_id, "retired_at")

    def checked(self) -> KeyConfig:
        return KeyConfig.parse(tomlkit.dumps(self.document), self.path)

    def commit(self) -> KeyConfig:
        """Files that the config points to must be on disk first."""
        config = self.checked()
        store(self.path, tomlkit.dumps(self.document))
        return config

    def _record_time(self, key_id: str, field: str) -> None:
        """The first time stands, because the key may have marked text ever since."""
        if field not in self.document["keys"][key_id]:
            self.document["keys"][key_id][field] = datetime.now(UTC).replace(microsecond=0)


@contextmanager
def editing(path: Path) -> Iterator[tuple[KeyConfig, Draft]]:
    """The config as it stands, and a draft that replaces it if the block ends well."""
    read_config_text(path)  # so that a mistyped path leaves no lock file behind
    with locked(path):
        text = read_config_text(path)
        config = KeyConfig.parse(text, path)
        draft = Draft(path, text)
        yield config, draft
        draft.commit()
