"""What a running verifier holds: its detector, kept in step with the config, its door and its signer."""

import logging
import threading
import time
from pathlib import Path

from dipmark_vllm.connection import VERIFIER_KEY_VARIABLE
from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.loading import ModelChoice
from dipmark_vllm.errors import ConfigError, DipmarkError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.watch import POLL_SECONDS, ConfigWatch
from dipmark_vllm.verifier.analysts import Door
from dipmark_vllm.verifier.live_detector import LiveDetector
from dipmark_vllm.verifier.signing import Signer, default_key_file, ensure_key

logger = logging.getLogger("dipmark.verifier")

_REFIT_SECONDS = 5  # between tries, after a failed one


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
        self._watch = ConfigWatch(config)
        self._detector = LiveDetector(self.config, model)
        if door.needs_key(self.config) and not door.has_keys(self.config):
            raise DipmarkError(
                "An open detector helps people scrub the mark. To serve it on any address but loopback, run "
                f"`dipmark analysts add NAME`, or set {VERIFIER_KEY_VARIABLE}."
            )

    @property
    def config(self) -> KeyConfig:
        return self._watch.config

    @property
    def detector(self) -> Detector:
        return self._detector.current

    @property
    def is_broken(self) -> bool:
        return bool(self._watch.problem) or self._detector.needs_fitting

    def follow_config(self) -> None:
        """From now on, take up a changed config. Fitting has its own thread, as it can hang."""
        threading.Thread(target=self._follow, name="dipmark-config", daemon=True).start()
        threading.Thread(target=self._keep_fitted, name="dipmark-fitting", daemon=True).start()

    def refresh(self) -> None:
        if not self._watch.refresh():
            return
        self._detector.take_up(self.config)
        if self._watch.problem:
            logger.error("The key config is broken. %s", self._watch.problem)
        else:
            logger.info("The key config was reloaded.")

    def _follow(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            self.refresh()

    def _keep_fitted(self) -> None:
        logged = None
        while True:
            problem = self._detector.fit() if self._detector.needs_fitting else None
            if problem and problem != logged:
                logger.error("A new or changed key is not in force yet, and will be tried again. %s", problem)
            logged = problem
            time.sleep(_REFIT_SECONDS if problem else POLL_SECONDS)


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
