"""What a run was made with and when, so that it can stand as a record of a test."""

import hashlib
import json
from datetime import datetime
from typing import Self

from pydantic import BaseModel

from dipmark_vllm.keys.config import SCHEME_SETTINGS, Key


class MarkingKey(BaseModel):
    key_id: str
    key_fingerprint: str
    tenant: str | None
    settings: dict[str, int | float]

    @classmethod
    def of(cls, key_id: str, key: Key) -> Self:
        settings = {name: getattr(key, name) for name in SCHEME_SETTINGS[key.scheme]}
        return cls(key_id=key_id, key_fingerprint=key.fingerprint, tenant=key.tenant, settings=settings)


class Conditions(BaseModel):
    started_at: datetime
    version: str  # of dipmark-vllm where the run was made
    weights: str | None  # what the server loaded, if it serves the model under another name
    keys: list[MarkingKey]  # the one that marked, or each active one if the server does not say
    keys_tried: int
    prompts: int
    prompts_sha256: str
    samples: int
    unsent_fields: list[str]  # of the requests in the file
    human_sha256: str | None


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
