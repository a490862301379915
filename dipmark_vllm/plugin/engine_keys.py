"""The keys of a vLLM process: the keyring for its model, and every secret that its workers have held."""

import os
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import CONFIG_VARIABLE, KeyConfig, config_path
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.tokenizers.loading import Source
from dipmark_vllm.keys.tokenizers.served import ServedTokenizer
from dipmark_vllm.keys.watch import ConfigWatch
from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.deciding.decision import Decision
from dipmark_vllm.scheme import Watermark

if TYPE_CHECKING:
    from vllm.config import VllmConfig

PROOF_METHOD = "dipmark_held_keys"


class ModelKeys:
    """The keyring for the served tokenizer, from a config that changes.

    What a new config takes away applies at `refresh`. What it adds waits for `fit`, which can fail.
    """

    def __init__(self, path: Path, tokenizer: ServedTokenizer) -> None:
        self._watch = ConfigWatch(path)
        self._tokenizer = tokenizer
        self._fitted = tokenizer.keyring(self._watch.config)
        self._fitted.require_active(tokenizer.name)
        self._misfit: str | None = None

    @property
    def keyring(self) -> Keyring:
        fitted, config = self._fitted, self._watch.config
        return fitted if fitted.config is config else fitted.under(config)

    @property
    def is_fitted(self) -> bool:
        return self._fitted.config is self._watch.config

    @property
    def problem(self) -> str | None:
        return self._watch.problem or self._misfit

    def refresh(self) -> bool:
        return self._watch.refresh()

    def fit(self) -> None:
        try:
            self._fitted = self._tokenizer.keyring(self._watch.config)
            self._misfit = None
        except Exception as error:  # the keys that fitted before go on
            self._misfit = str(error) if isinstance(error, DipmarkError) else repr(error)

    def latest(self) -> Keyring:
        """The keyring as the files stand now."""
        self.refresh()
        if not self.is_fitted:
            self.fit()
        return self.keyring


class HeldKeys:
    """Watermarks by `draw_fingerprint`.

    None is ever dropped, so a request ends under the key it began with.
    """

    def __init__(self, config: KeyConfig, watch: ConfigWatch | None = None) -> None:
        self.first_config = config
        self._watch = watch
        self._watermarks: dict[str | None, Watermark] = {}
        self._add(config)

    def refresh(self) -> list[str]:
        """Take up the keys that the config has gained. Returns the fingerprints of all that are held."""
        # The front end reports a broken config, or the keys that are lacking.
        if self._watch is not None and self._watch.refresh():
            self._add(self._watch.config)
        return list(filter(None, self._watermarks))

    def watermark_for(self, decision: Decision) -> Watermark:
        if decision.draw_fingerprint not in self._watermarks:
            self.refresh()
        if decision.draw_fingerprint not in self._watermarks:
            raise lacking(decision, "this engine's key config does not have it")
        return self._watermarks[decision.draw_fingerprint]

    def _add(self, config: KeyConfig) -> None:
        self._watermarks.update({key.draw_fingerprint: key.watermark for key in config.keys.values()})


def lacking(decision: Decision, cause: str) -> DipmarkError:
    """It stops the engine, which is better than serving unmarked text that is counted as marked."""
    return DipmarkError(
        f"DiPmark stops this engine: the front end marks with key {decision.key_id}, but {cause}. "
        "Give every node the same key config."
    )


def is_configured() -> bool:
    return bool(os.environ.get(CONFIG_VARIABLE))


def held_keys() -> HeldKeys:
    return _held_keys(config_path())


def prove_keys(_worker: Any) -> list[str]:
    """A worker's answer when the front end asks what it holds."""
    return held_keys().refresh() if is_configured() else []


def served_tokenizer(vllm_config: "VllmConfig") -> ServedTokenizer:
    model = vllm_config.model_config
    source = Source(model.tokenizer, Path(), model.tokenizer_revision, model.trust_remote_code)
    return _served_tokenizer(source, vllm_internals.cached_tokenizer_from_config(model))


def first_keyring(vllm_config: "VllmConfig | None") -> Keyring:
    """From the config as this process first read it. Only our endpoint plugin follows a changing one."""
    if vllm_config is None:
        return _first_keyring(config_path(), None)
    return _first_keyring(config_path(), served_tokenizer(vllm_config))


@cache
def _held_keys(path: Path) -> HeldKeys:
    watch = ConfigWatch(path)
    return HeldKeys(watch.config, watch)


@cache
def _served_tokenizer(source: Source, loaded: Any) -> ServedTokenizer:
    return ServedTokenizer(
        source, None if loaded is None else partial(loaded.encode, add_special_tokens=False)
    )


@cache
def _first_keyring(path: Path, tokenizer: ServedTokenizer | None) -> Keyring:
    config = _held_keys(path).first_config
    keyring = Keyring.select(config) if tokenizer is None else tokenizer.keyring(config)
    keyring.require_active("which is unknown" if tokenizer is None else tokenizer.name)
    return keyring
