"""What the canary holds a server to: a key config, or a verifier that keeps the secrets to itself."""

from dataclasses import dataclass
from typing import Self

from dipmark_vllm.detect import Detector
from dipmark_vllm.keys.config import KeyConfig, Policy
from dipmark_vllm.keys.facts import KeyList
from dipmark_vllm.verifier.client import RemoteDetector


@dataclass(frozen=True)
class Reference:
    detector: Detector | RemoteDetector
    listed: KeyList
    config: KeyConfig | None = None  # a verifier tells nobody of tenants and policies

    @classmethod
    def from_config(cls, config: KeyConfig) -> Self:
        return cls(Detector.from_config(config, model=False), KeyList.of(config, config.keys), config)

    @classmethod
    def from_verifier(cls, url: str) -> Self:
        detector = RemoteDetector(url)
        return cls(detector, detector.key_list())

    def policies(self, tenant: str | None, is_identified: bool) -> set[Policy]:
        """All that the config may give this caller. One who is not identified may be any tenant."""
        if self.config is None:
            return set()
        own = {name: each.policy or self.config.policy for name, each in self.config.tenants.items()}
        if is_identified:
            return {own.get(tenant or "", self.config.policy)}
        return {self.config.policy, *own.values()}

    def keys_of_others(self, tenant: str | None) -> list[str]:
        """Those that must never mark this tenant's replies. A tenant without a key of its own shares."""
        owners = {key_id: key.tenant for key_id, key in self.config.keys.items()} if self.config else {}
        owner = tenant if tenant in owners.values() else None
        return [key_id for key_id in owners if owners[key_id] != owner]
