"""Choosing the key that an adapter marks with."""

from collections.abc import Mapping

from tokenizers import Tokenizer

from dipmark_vllm.errors import ConfigError, TokenizerError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.tokenizers import key_tokenizers


def marking_key(
    config: KeyConfig, key_id: str | None, vocabulary: Mapping[str, int] | None = None
) -> tuple[str, Tokenizer]:
    """The named key, or else the active one, with its tokenizer, whose ids `vocabulary` must share."""
    if key_id is not None and (key_id not in config.keys or config.keys[key_id].retired):
        raise ConfigError(f"Key {key_id!r} is retired, or is not in the key config.")
    candidates = config.active if key_id is None else [key_id]
    if not candidates:
        raise ConfigError("No key is active, so this config can only detect.")
    if vocabulary is None and len(candidates) > 1:
        raise ConfigError(f"Several keys are active ({', '.join(candidates)}). Name one with key_id.")
    tokenizers = key_tokenizers(config)
    for candidate in candidates:
        if vocabulary is None or tokenizers[candidate].get_vocab().items() <= vocabulary.items():
            return candidate, tokenizers[candidate]
    raise TokenizerError(
        f"Key {' or '.join(candidates)} was made for another tokenizer, so the mark could not be detected."
    )
