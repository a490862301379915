"""Choosing the key that an adapter marks with."""

from collections.abc import Mapping
from functools import cache

from tokenizers import Tokenizer

from dipmark_vllm.errors import ConfigError, TokenizerError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.tokenizers.loading import key_tokenizers


def marking_key(
    config: KeyConfig, key_id: str | None, vocabulary: Mapping[str, int] | None = None
) -> tuple[str, Tokenizer]:
    """The named key, or else the active one, with its tokenizer, whose ids `vocabulary` must share."""
    tokenizers = cache(lambda: key_tokenizers(config))  # a bad choice is refused before any download
    shared = [each for each in config.active if config.keys[each].tenant is None]
    candidates = [key_id] if key_id in config.keys else shared
    fitting = [
        config.keys[each]
        for each in candidates
        if vocabulary is None or tokenizers()[each].get_vocab().items() <= vocabulary.items()
    ]
    if candidates and not fitting:
        raise TokenizerError(
            f"Key {' or '.join(candidates)} was made for another tokenizer, so the mark could not "
            "be detected."
        )
    try:
        keyring = Keyring.select(config, fitting.__contains__)
    except ConfigError as several_are_active:
        raise ConfigError(f"{several_are_active} Name one with key_id.") from None
    # Whoever holds the config may mark for any tenant, by naming its key.
    tenant = config.keys[key_id].tenant if key_id in config.keys else None
    chosen = keyring.choose(key_id, tenant)
    return chosen, tokenizers()[chosen]
