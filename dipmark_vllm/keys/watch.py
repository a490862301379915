"""A config that changes while a server runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig

POLL_SECONDS = 1.0

Built = TypeVar("Built")


class ConfigWatch:
    """The config that is in force in a running process."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.config = KeyConfig.load(path)
        self.problem: str | None = None  # why the file is broken, or what it has lost

    def refresh(self) -> bool:
        """Returns whether `config` or `problem` changed. It never raises."""
        before = self.config, self.problem
        try:
            config = KeyConfig.load(self._path)
            if config != self.config:
                self.config = config
            self.problem = None
        except Exception as error:  # nothing may end the watch, or a later revocation would go unseen
            self.problem = str(error) if isinstance(error, DipmarkError) else repr(error)
        return (self.config, self.problem) != before


class Watched(Generic[Built]):
    """What `build` made of the last good config at `path`.

    The files are read anew at each `refresh`. That sees a Kubernetes Secret's link swap, a network file
    system and a changed secret file alike, where notifications would miss some.
    """

    def __init__(self, path: Path, build: Callable[[KeyConfig], Built]) -> None:
        self._path = path
        self._build = build
        self._config = KeyConfig.load(path)
        self.current = build(self._config)
        self.problem: str | None = None  # why the file as it now stands is not in force

    def refresh(self) -> bool:
        """Returns whether `current` or `problem` changed."""
        before = self._config, self.problem
        try:
            config = KeyConfig.load(self._path)
            if config != self._config:
                self.current = self._build(config)
                self._config = config
            self.problem = None
        except Exception as error:  # nothing may end the watch, or a later revocation would go unseen
            self.problem = str(error) if isinstance(error, DipmarkError) else repr(error)
        return (self._config, self.problem) != before
