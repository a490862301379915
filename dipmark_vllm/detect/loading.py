"""A config's keys as the detector needs them: each with its tokenizer, and a model if one fits."""

import os
from collections.abc import Collection
from functools import lru_cache
from typing import Literal

from tokenizers import Tokenizer

from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.errors import ConfigError, TokenizerError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.keys.tokenizers.fingerprint import differences
from dipmark_vllm.keys.tokenizers.loading import key_tokenizers
from dipmark_vllm.models import LanguageModel, open_model

ModelChoice = str | os.PathLike[str] | LanguageModel | Literal[False] | None

_open_named_model = lru_cache(4)(open_model)  # a verifier reloads its config, and must not reload weights


def detector_keys(config: KeyConfig, model: ModelChoice, key_ids: Collection[str]) -> tuple[DetectorKey, ...]:
    """The active keys come first, because a tie goes to the first."""
    if unknown := [key_id for key_id in key_ids if key_id not in config.keys]:
        raise ConfigError(f"There is no key {unknown[0]!r}. `dipmark keys list` shows them.")
    wanted = sorted(dict.fromkeys(key_ids or config.keys), key=lambda key_id: key_id not in config.active)
    keys = {key_id: config.keys[key_id] for key_id in wanted}
    tokenizers = key_tokenizers(config.model_copy(update={"keys": keys}))
    if model is None:
        models = _named_models(config, tokenizers)
    else:
        models = {} if model is False else _fitted(model, tokenizers)
    return tuple(
        DetectorKey(
            key_id,
            key.watermark,
            tokenizers[key_id],
            key.retired,
            models.get(key_id),
            key.tenant,
            key.retired_reason,
        )
        for key_id, key in keys.items()
    )


def _named_models(config: KeyConfig, tokenizers: dict[str, Tokenizer]) -> dict[str, LanguageModel]:
    """A key's `detector_model` also serves the keys with its tokenizer that name none."""
    names = {key_id: config.keys[key_id].detector_model for key_id in tokenizers}
    models: dict[str, LanguageModel] = {}
    for name in filter(None, dict.fromkeys(names.values())):
        fitted = _fitted(_open_named_model(name, config.folder), tokenizers)
        for key_id, own_name in names.items():
            if own_name == name and key_id not in fitted:
                raise TokenizerError(
                    f"keys.{key_id}.detector_model: {name} has another tokenizer than the key."
                )
            if own_name == name or (own_name is None and key_id in fitted and key_id not in models):
                models[key_id] = fitted[key_id]
    return models


def _fitted(
    choice: str | os.PathLike[str] | LanguageModel, tokenizers: dict[str, Tokenizer]
) -> dict[str, LanguageModel]:
    """The model, under the id of each key whose tokenizer it shares."""
    model = choice if isinstance(choice, LanguageModel) else open_model(choice)
    distinct = {id(tokenizer): tokenizer for tokenizer in tokenizers.values()}  # keys share theirs
    encode = model.sample_ids.__getitem__
    fits = {identity: not differences(tokenizer, encode) for identity, tokenizer in distinct.items()}
    fitted = {key_id: model for key_id, tokenizer in tokenizers.items() if fits[id(tokenizer)]}
    if not fitted:
        raise TokenizerError(
            f"The model {model.name} has another tokenizer than every key, so it cannot help. Name the "
            "model that was served, or a smaller one with the same tokenizer."
        )
    return fitted
