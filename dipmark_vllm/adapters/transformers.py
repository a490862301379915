"""Marking under Transformers' `generate`.

`generate` applies temperature and truncation after the processors in `logits_processor=`, which
would bias the reweight. What `watermarking_config=` builds runs after them all.
"""

import inspect
import json
import os
from dataclasses import dataclass
from typing import Any, Self

from dipmark_vllm.adapters.keys import marking_key
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.scheme import Watermark

try:
    from transformers.generation.configuration_utils import BaseWatermarkingConfig, GenerationConfig

    from dipmark_vllm.adapters.processor import DipmarkLogitsProcessor
except ModuleNotFoundError as error:
    raise DipmarkError(
        f"{error.name} is missing: install dipmark-vllm with the extra `transformers`."
    ) from None


@dataclass
class DipmarkConfig(BaseWatermarkingConfig):
    """Pass it as `generate(..., do_sample=True, watermarking_config=...)`. Calls and threads may share it."""

    key_id: str
    watermark: Watermark

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] | None = None, *, tokenizer: Any, key_id: str | None = None
    ) -> Self:
        """Mark with the config's active key for the model's `tokenizer`, or with the key named."""
        config = KeyConfig.load(path)
        key_id, _ = marking_key(config, key_id, tokenizer.get_vocab())
        return cls(key_id, config.keys[key_id].watermark)

    def construct_processor(self, vocab_size: int, device: Any = None) -> DipmarkLogitsProcessor:
        # Transformers does not tell a watermark how it will decode, so ask the caller. A search over
        # reweighted scores would return other text than the model's best, with no error.
        variables = inspect.stack(0)[1].frame.f_locals.values()
        found = [value for value in variables if isinstance(value, GenerationConfig)]
        if not found:
            raise DipmarkError(
                "The watermark cannot tell whether this text is sampled, as its caller holds no "
                "GenerationConfig. Pass it to `generate` as watermarking_config. If you did, this "
                "version of Transformers is not supported."
            )
        if any(not settings.do_sample or (settings.num_beams or 1) > 1 for settings in found):
            raise DipmarkError("Only sampled text can be marked: pass do_sample=True, and no num_beams.")
        return DipmarkLogitsProcessor(self.watermark)

    def validate(self) -> None:
        """The key config was checked as it was read."""

    def to_dict(self) -> None:
        """Transformers prints and saves generation settings through this.

        They must not hold the secret, and Transformers could load nothing else here but its own watermark.
        """

    def to_json_string(self) -> str:
        return json.dumps({"dipmark_key": self.key_id})
