"""What a running verifier holds: its detector, kept in step with the config, its door and its signer."""

import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

from dipmark_vllm.connection import VERIFIER_KEY_VARIABLE
from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.loading import ModelChoice
from dipmark_vllm.errors import ConfigError, DipmarkError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.watch import POLL_SECONDS, Watched
from dipmark_vllm.verifier.analysts import Door
from dipmark_vllm.verifier.signing import Signer, default_key_file, ensure_key

logger = logging.getLogger("dipmark.verifier")


class Loaded(NamedTuple):
    config: KeyConfig
    detector: Detector


class Verifier:
    def __init__(
        self,
        config: Path,
        door: Door,
        model: ModelChoice = None,
        signer: Signer | None = None,
        allow_tokens: bool = False,
    ) -> None:
        self.door = door
        self.signer = signer
        self.allow_tokens = allow_tokens
        self.keys = Watched(config, lambda loaded: Loaded(loaded, Detector.from_config(loaded, model=model)))
        loaded = self.keys.current.config
        if door.needs_key(loaded) and not door.has_keys(loaded):
            raise DipmarkError(
                "An open detector helps people scrub the mark. To serve it on any address but loopback, run "
                f"`dipmark analysts add NAME`, or set {VERIFIER_KEY_VARIABLE}."
            )

    def follow_config(self) -> None:
        """From now on, take up a changed config."""
        threading.Thread(target=self._follow, name="dipmark-config", daemon=True).start()

    def _follow(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            if not self.keys.refresh():
                continue
            if self.keys.problem:
                logger.error("The last good key config stays in force. %s", self.keys.problem)
            else:
                logger.info("The key config was reloaded.")


def log_to_stderr() -> None:
    """The access log, and changes of the config."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.handlers[:] = [handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def open_signer(config: Path, key_file: Path | None, issuer: str | None = None) -> Signer | None:
    """A file that is named must exist, as replicas must share it. Otherwise one is made beside the config."""
    if key_file is None:
        key_file = default_key_file(config)
        try:
            ensure_key(key_file)
        except ConfigError as error:
            logger.warning("Results cannot be signed. %s. Name a key file with --signing-key.", error)
            return None
    return Signer(key_file, issuer)
