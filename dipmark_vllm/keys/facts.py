"""What can be told of a config's keys without their secrets."""

from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel

from dipmark_vllm.keys.config import KeyConfig, State


class KeyFacts(BaseModel):
    fingerprint: str
    scheme: str
    state: State


class KeyList(BaseModel):
    keys: dict[str, KeyFacts]

    @classmethod
    def of(cls, config: KeyConfig, key_ids: Iterable[str]) -> Self:
        states, wanted = config.states(), set(key_ids)
        return cls(
            keys={
                key_id: KeyFacts(fingerprint=key.fingerprint, scheme=key.scheme, state=states[key_id])
                for key_id, key in config.keys.items()
                if key_id in wanted
            }
        )

    def in_state(self, state: State) -> list[str]:
        return [key_id for key_id, key in self.keys.items() if key.state == state]
