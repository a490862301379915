"""A detector's model whose answers are kept on disk. They depend on no key, so a run pays for them once."""

import hashlib
import pickle
import sqlite3
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from dipmark_vllm.models import LanguageModel, Predictions, Prompt, open_model
from dipmark_vllm.models.base import ModelError, Piece


class StoredModel(LanguageModel):
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self._store = sqlite3.connect(folder / "predictions.sqlite", timeout=600, check_same_thread=False)
        self._store.execute("CREATE TABLE IF NOT EXISTS answers (digest BLOB PRIMARY KEY, answer BLOB)")
        self.context_length = self._model.context_length

    @cached_property
    def _model(self) -> LanguageModel:
        return open_model(self.name)

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        return self._model.encode(text, special_tokens)

    def encode_chat(self, prompt: Prompt) -> list[int] | None:
        return self._model.encode_chat(prompt)

    def predict(self, pieces: Sequence[Piece]) -> list[Predictions | ModelError]:
        digests = [hashlib.sha256(repr((self.name, piece)).encode()).digest() for piece in pieces]
        answers = {digest: self._stored(digest) for digest in digests}
        missing = {
            digest: piece for digest, piece in zip(digests, pieces, strict=True) if answers[digest] is None
        }
        for digest, answer in zip(missing, self._model.predict(list(missing.values())), strict=True):
            if isinstance(answer, ModelError):
                raise answer
            answers[digest] = answer
        with self._store:
            rows = [(digest, pickle.dumps(answers[digest])) for digest in missing]
            self._store.executemany("REPLACE INTO answers VALUES (?, ?)", rows)
        return [answers[digest] for digest in digests]

    def _stored(self, digest: bytes) -> Predictions | None:
        row = self._store.execute("SELECT answer FROM answers WHERE digest = ?", [digest]).fetchone()
        return row and pickle.loads(row[0])


stored_model = cache(StoredModel)
