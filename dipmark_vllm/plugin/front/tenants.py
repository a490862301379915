"""Who sent a request, on a server whose config has tenants."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.datastructures import Headers

from dipmark_vllm.keys.access import bearer_token, digest_of, names_by_digest
from dipmark_vllm.keys.config import KeyConfig


class Identity(NamedTuple):
    is_known: bool
    tenant: str | None = None  # None for the operator, who holds one of vLLM's own API keys


class Tenants:
    def __init__(self, config: KeyConfig, operator_keys: Sequence[str]) -> None:
        self.config = config
        self._by_digest = names_by_digest(config.tenants)
        self._operator_digests = set(map(digest_of, operator_keys))

    def identify(self, headers: Headers) -> Identity:
        # Anthropic's clients send their key in the second header.
        digest = digest_of(bearer_token(headers.get("Authorization", "")) or headers.get("X-Api-Key", ""))
        if digest in self._by_digest:
            return Identity(True, self._by_digest[digest])

        is_operator = digest in self._operator_digests
        header = self.config.trusted_tenant_header
        named = headers.getlist(header) if header else []
        if not named:
            return Identity(is_operator)
        # A gateway that appends its header to the client's would leave two.
        is_from_gateway = len(named) == 1 and (is_operator or not self._operator_digests)
        return (
            Identity(True, named[0])
            if is_from_gateway and named[0] in self.config.tenants
            else Identity(False)
        )
