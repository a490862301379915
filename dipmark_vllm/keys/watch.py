"""A config that changes while a process runs.

Closed stays closed: a file that is broken or has lost something can take rights away, and gives none.
"""

import tomllib
from pathlib import Path

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig, decode, read_bounded, resolve
from dipmark_vllm.keys.losses import Ended, losses, places_in
from dipmark_vllm.keys.merging import narrowed, with_edit
from dipmark_vllm.keys.pieces import Place, Tables, salvage, tables_in

POLL_SECONDS = 1.0
_LOSSES_SHOWN = 5


class ConfigWatch:
    """The config that is in force. `config` stays the same object for as long as it does not change.

    The files are read anew at each `refresh`, and parsed only if they differ. That sees a Kubernetes Secret's
    link swap, a network file system and a changed secret file alike, where notifications would miss some.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._ended = Ended()
        self._look()
        self.config = KeyConfig.load(path)
        self.problem: str | None = None  # why the file is broken, or what it has lost
        self._known = self.config  # as `config`, but for what is withheld while the file is broken
        self._last_valid = self.config
        self._last_losses: dict[Place, str] = {}

    def refresh(self) -> bool:
        """Returns whether `config` or `problem` changed. It never raises."""
        config, problem = self.config, self.problem
        try:
            if self._files_differ():
                self._follow()
        except Exception as error:  # nothing may end the watch, or a later revocation would go unseen
            self.problem = str(error) if isinstance(error, DipmarkError) else repr(error)
            if not isinstance(error, DipmarkError):
                self._seen.clear()  # it may not be the file's fault, so try again
        return self.config is not config or self.problem != problem

    def _files_differ(self) -> bool:
        has_moved = KeyConfig.folder_of(self._path) != self._folder
        return has_moved or not self._seen or any(_contents(file) != was for file, was in self._seen.items())

    def _look(self) -> tuple[Tables, bool]:
        """The file's tables, valid or not, and whether they are all that it has.

        It comes before each load, so that a change between the two is noticed at the next refresh.
        """
        self._folder = KeyConfig.folder_of(self._path)
        contents = _contents(self._path)
        self._seen = {self._path: contents}
        if contents is None:
            return {}, False
        text = decode(contents, errors="replace")
        try:
            tables, is_complete = tables_in(tomllib.loads(text)), True
        except (ValueError, RecursionError):
            tables, is_complete = salvage(text), False
        for table in tables.values():
            if isinstance(table.get("secret_file"), str):
                file = resolve(table["secret_file"], self._folder)
                self._seen[file] = _contents(file)
        self._ended.note_flags(tables)
        return tables, is_complete

    def _follow(self) -> None:
        tables, is_complete = self._look()
        try:
            config = KeyConfig.load(self._path)
        except Exception:
            self._ended.note_replacements(self._known, tables)
            self._enforce(
                narrowed(self._known if is_complete else self.config, self._ended, tables, is_complete)
            )
            raise
        lost = losses(self._known, self._ended, config)
        if not lost:
            self._learn(config)
        elif self._is_edit(lost):
            self._learn(with_edit(self._known, self._last_valid, config, lost))
        else:
            self._ended.note_replacements(self._known, tables)
        self._enforce(narrowed(self._known, self._ended, tables, is_complete) if lost else config)
        self._last_valid, self._last_losses = config, lost
        self.problem = self._describe(sorted(lost.values())) if lost else None

    def _is_edit(self, lost: dict[Place, str]) -> bool:
        """Whether the operator is working on with a file that had lost something, as with a pruned key."""
        has_lost_more = not lost.items() <= self._last_losses.items()
        mended = self._last_losses.keys() - lost.keys()
        has_grown_back = not (mended & places_in(self._known)) <= places_in(self._last_valid)
        return not has_lost_more and not has_grown_back

    def _learn(self, config: KeyConfig) -> None:
        self._ended.note_edit(self._known, config)
        self._known = config

    def _enforce(self, config: KeyConfig) -> None:
        if config != self.config:
            self.config = config

    def _describe(self, lost: list[str]) -> str:
        unshown = len(lost) - _LOSSES_SHOWN
        listed = "; ".join(lost[:_LOSSES_SHOWN]) + (f"; and {unshown} more" if unshown > 0 else "")
        return (
            f"{self._path} looks cut short, or like an older copy: {listed}. "
            "Restore the whole file, or restart this process if the change is meant."
        )


def _contents(file: Path) -> bytes | None:
    try:
        return read_bounded(file)
    except (OSError, ValueError):  # loading it names the cause
        return None
