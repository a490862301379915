"""The copy of a model's tokenizer that is kept beside the config, as a hub name can change or vanish."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.storage import store
from dipmark_vllm.keys.tokenizers.fingerprint import fingerprint
from dipmark_vllm.keys.tokenizers.loading import Source, build, definitions


@dataclass(frozen=True)
class SavedTokenizer:
    name: str
    tokenizer: Tokenizer
    fingerprint: str

    @classmethod
    def of(cls, source: Source) -> Self:
        if not source.name.strip():
            raise ConfigError("--tokenizer is empty. Give the hub name or the path of the model you serve.")
        tokenizer = build(next(definitions(source)), source)
        return cls(source.name, tokenizer, fingerprint(tokenizer))

    def save(self, folder: Path) -> dict[str, str]:
        """Returns the fields by which a key points to the copy."""
        stem = Path(self.name).name.removesuffix(".json")
        label = re.sub(r"[^A-Za-z0-9_.-]+", "-", stem)[:64].strip(".-") or "tokenizer"
        ending = f"{self.fingerprint[:12]}.json"
        earlier_copy = min(folder.glob(f"tokenizers/*-{ending}"), default=None)
        file = earlier_copy or folder / "tokenizers" / f"{label}-{ending}"
        store(file, self.tokenizer.to_str(), mode=0o644)
        return {"tokenizer": f"tokenizers/{file.name}", "tokenizer_fingerprint": self.fingerprint}
