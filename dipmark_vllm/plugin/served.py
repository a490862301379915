"""The keys that a server may mark with: those made for the tokenizer that it serves."""

import os
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Self

from dipmark_vllm.errors import ConfigError, TokenizerError
from dipmark_vllm.keys.config import CONFIG_VARIABLE, Key, KeyConfig, Policy
from dipmark_vllm.keys.tokenizers import fingerprint, key_fingerprints, load_tokenizer

if TYPE_CHECKING:
    from vllm.config import VllmConfig


@dataclass(frozen=True)
class ServedKeys:
    policy: Policy
    active: str
    keys: dict[str, Key]  # for this tokenizer, and not retired

    @classmethod
    def select(cls, config: KeyConfig, tokenizer: str | None, served_fingerprint: str | None) -> Self:
        """`served_fingerprint` is None for an engine that deals in token ids only."""
        fingerprints = key_fingerprints(config)
        active = [key_id for key_id in config.active if served_fingerprint in (None, fingerprints[key_id])]
        if not active:
            made_for = ", ".join(
                f"{key_id} is for {config.keys[key_id].tokenizer}" for key_id in config.active
            )
            raise TokenizerError(
                f"No active key was made for the served tokenizer, {tokenizer}, so its text could not be "
                f"detected ({made_for or 'none is active'}). "
                f"Add a key with `dipmark keys rotate --tokenizer {tokenizer}`."
            )
        if len(active) > 1:
            raise ConfigError(f"active: {' and '.join(active)} could each mark this model. Keep one of them.")
        keys = {
            key_id: key
            for key_id, key in config.keys.items()
            if not key.retired and fingerprints[key_id] == fingerprints[active[0]]
        }
        return cls(config.policy, active[0], keys)


def configured() -> KeyConfig | None:
    """The key config as this process first read it, so that it stays in step with the engine's."""
    path = os.environ.get(CONFIG_VARIABLE)
    return _snapshot(path) if path else None


def served_keys(vllm_config: "VllmConfig | None") -> ServedKeys | None:
    """None without a key config."""
    path = os.environ.get(CONFIG_VARIABLE)
    if not path:
        return None
    if vllm_config is None:
        return _select(path, None, None, True)
    model = vllm_config.model_config
    return _select(path, model.tokenizer, model.tokenizer_revision, model.skip_tokenizer_init)


@cache
def _snapshot(path: str) -> KeyConfig:
    return KeyConfig.load(path)


@cache
def _select(path: str, tokenizer: str | None, revision: str | None, may_lack_tokenizer: bool) -> ServedKeys:
    served_fingerprint = None
    try:
        if tokenizer:
            served_fingerprint = fingerprint(load_tokenizer(tokenizer, revision=revision))
    except TokenizerError:
        if not may_lack_tokenizer:
            raise
    return ServedKeys.select(_snapshot(path), tokenizer, served_fingerprint)
