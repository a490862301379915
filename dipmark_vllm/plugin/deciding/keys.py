"""The keys that may mark the served model's text."""

from functools import cache
from pathlib import Path

from vllm.config import VllmConfig

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig, config_path
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.tokenizers.fingerprint import Encode
from dipmark_vllm.keys.tokenizers.loading import Source
from dipmark_vllm.keys.tokenizers.served import ServedTokenizer
from dipmark_vllm.keys.watch import ConfigWatch
from dipmark_vllm.plugin.vllm_internals import VllmChanged
from dipmark_vllm.plugin.vllm_internals.process import served_encoder


class ModelKeys:
    """The keyring for the served tokenizer, from a config that changes.

    What a new config takes away applies at `refresh`. What it adds waits for `fit`, which can fail.
    """

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._watch = ConfigWatch(config_path())
        self._tokenizer = tokenizer = _served_tokenizer(vllm_config)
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


def first_keyring(vllm_config: VllmConfig | None) -> Keyring:
    """From the config as this process first read it. Only our endpoint plugin follows a changing one."""
    tokenizer = None if vllm_config is None else _served_tokenizer(vllm_config)
    return _first_keyring(config_path(), tokenizer)


@cache
def _first_keyring(path: Path, tokenizer: ServedTokenizer | None) -> Keyring:
    config = KeyConfig.load(path)
    if tokenizer is None:
        _require_one_tokenizer(config)
        return Keyring.select(config)
    keyring = tokenizer.keyring(config)
    keyring.require_active(tokenizer.name)
    return keyring


def _require_one_tokenizer(config: KeyConfig) -> None:
    """The engine has checked that a key fits its model. If all keys share a tokenizer, then all do."""
    usable = [key for key in config.keys.values() if not key.retired]
    if len({key.tokenizer_fingerprint or key.tokenizer for key in usable}) > 1:
        raise VllmChanged(
            "it does not show which model a request is for, and the key config has keys for several. "
            "Serve with `dipmark serve`, or with a config for this model alone"
        )


def _served_tokenizer(vllm_config: VllmConfig) -> ServedTokenizer:
    model = vllm_config.model_config
    source = Source(model.tokenizer, Path(), model.tokenizer_revision, model.trust_remote_code)
    return _tokenizer_from(source, served_encoder(vllm_config))


@cache
def _tokenizer_from(source: Source, encode: Encode | None) -> ServedTokenizer:
    return ServedTokenizer(source, encode)
