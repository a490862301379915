"""Who sent a request, and which routes are open to them, on a server whose config has tenants."""

from collections.abc import Sequence
from typing import NamedTuple

from starlette.datastructures import Headers

from dipmark_vllm.keys.access import bearer_token, digest_of, names_by_digest
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.plugin.deciding.decision import Refusal
from dipmark_vllm.plugin.vllm_internals import routes

STATUS_ROUTE = "/v1/watermark"

_UNKNOWN = Refusal("unknown_tenant", "The API key is missing or wrong, or the tenant is unknown.", 401)
_REVOKED = Refusal("revoked", "This tenant's access was revoked.", 401)
_NOT_FOR_TENANTS = Refusal(
    "forbidden", "A tenant may not use this route. It needs the operator's API key.", 403
)


class Sender(NamedTuple):
    tenant: str | None = None  # None for the operator, who holds one of vLLM's own API keys
    refusal: Refusal | None = None  # why it is not let in
    is_probe: bool = False  # only its API key can say so

    def refusal_at(self, path: str) -> Refusal | None:
        """Rights are lists, so a route that a newer vLLM adds is the operator's alone."""
        if routes.is_public(path):
            return None
        if self.refusal is not None or self.tenant is None:
            return self.refusal
        is_allowed = path == STATUS_ROUTE or routes.is_for_clients(path)
        return None if is_allowed else _NOT_FOR_TENANTS


class Access:
    def __init__(self, operator_keys: Sequence[str]) -> None:
        self._operator_digests = set(map(digest_of, operator_keys))
        self._config: KeyConfig | None = None
        self._tenant_by_digest: dict[str, str] = {}
        self._gateway_headers: set[str] = set()  # every one that a config has ever named

    def identify(self, headers: Headers, config: KeyConfig) -> Sender:
        if config is not self._config:
            self._follow(config)
        # Anthropic's clients send their key in the second header.
        digest = digest_of(bearer_token(headers.get("Authorization", "")) or headers.get("X-Api-Key", ""))
        if digest in self._tenant_by_digest:
            name = self._tenant_by_digest[digest]
            return _tenant(name, config, is_probe=digest in config.tenants[name].probe_sha256)
        if digest not in self._operator_digests:
            return Sender(refusal=_UNKNOWN)

        claims = [(header, name) for header in self._gateway_headers for name in headers.getlist(header)]
        if not claims:
            return Sender()
        # A gateway that appends its header to the client's would leave two. And where a config has lost
        # the header, the gateway's tenants must not pass for the operator.
        header, name = claims[0]
        is_trusted = len(claims) == 1 and header == (config.trusted_tenant_header or "").lower()
        return _tenant(name, config) if is_trusted else Sender(refusal=_UNKNOWN)

    def _follow(self, config: KeyConfig) -> None:
        self._config = config
        self._tenant_by_digest = names_by_digest(config.tenants)
        if config.trusted_tenant_header is not None:
            self._gateway_headers.add(config.trusted_tenant_header.lower())


def gateway_problem(config: KeyConfig, operator_keys: Sequence[str]) -> str | None:
    if config.trusted_tenant_header is None or operator_keys:
        return None
    return (
        "The key config has trusted_tenant_header, and the server has no API key by which to know the "
        "gateway. Start it with an --api-key that only the gateway holds."
    )


def _tenant(name: str, config: KeyConfig, is_probe: bool = False) -> Sender:
    if name not in config.tenants:
        return Sender(refusal=_UNKNOWN)
    return Sender(name, _REVOKED if config.tenants[name].revoked else None, is_probe)
