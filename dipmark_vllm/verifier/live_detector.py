"""A detector that follows its config.

Fitting is slow and can fail: it loads a key's tokenizer, and asks a model whether it shares that. So a key
takes the fit of any earlier key of its kind at once, and only a new kind waits.
"""

import threading
from dataclasses import replace

from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.loading import ModelChoice, detector_keys
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import Key, KeyConfig

Kind = tuple[str, str | None, str | None]  # all of a key that its fit depends on


class LiveDetector:
    def __init__(self, config: KeyConfig, model: ModelChoice) -> None:
        self._config = config
        self._model = model
        self._lock = threading.Lock()
        self._wanted = _kinds_in(config)
        self.current = Detector.from_config(config, model=model)
        self._fits = {_kind_of(config.keys[key.id]): key for key in self.current.keys}

    @property
    def needs_fitting(self) -> bool:
        return self._wanted != self._fits.keys()

    def take_up(self, config: KeyConfig) -> None:
        """It waits for no file and no model."""
        with self._lock:
            self._config = config
            self._wanted = _kinds_in(config)
            self._assemble()

    def fit(self) -> str | None:
        """Returns the reason if it failed. The keys that were fitted before then go on detecting."""
        config = self._config
        try:
            keys = detector_keys(config, self._model, ())
        except Exception as error:  # a model's server can cause anything, and it will be tried again
            return str(error) if isinstance(error, DipmarkError) else repr(error)
        with self._lock:
            self._fits = {_kind_of(config.keys[key.id]): key for key in keys}
            self._assemble()
        return None

    def _assemble(self) -> None:
        config = self._config
        earlier = {key.id: key for key in self.current.keys}
        keys: list[DetectorKey] = []
        for key_id in dict.fromkeys([*_active_in_order(config), *config.keys]):
            key = config.keys[key_id]
            if fit := self._fits.get(_kind_of(key)) or earlier.get(key_id):
                keys.append(
                    replace(
                        fit,
                        id=key_id,
                        watermark=key.watermark,
                        retired=key.retired,
                        tenant=key.tenant,
                        retired_reason=key.retired_reason,
                    )
                )
        self.current = Detector(tuple(keys), config.threshold)


def _active_in_order(config: KeyConfig) -> list[str]:
    """They come first, because a tie goes to the first."""
    active = set(config.active)
    return [key_id for key_id in config.keys if key_id in active]


def _kind_of(key: Key) -> Kind:
    return key.tokenizer, key.tokenizer_fingerprint, key.detector_model


def _kinds_in(config: KeyConfig) -> set[Kind]:
    return set(map(_kind_of, config.keys.values()))
