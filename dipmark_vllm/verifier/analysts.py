"""Who may ask the verifier. That is settled from the config alone, and waits for nothing else."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from fastapi import HTTPException, Request

from dipmark_vllm.connection import is_loopback
from dipmark_vllm.keys.access import bearer_token, digest_of, names_by_digest
from dipmark_vllm.keys.config import KeyConfig

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")  # the starts of their names


@dataclass(frozen=True)
class Caller:
    name: str
    texts_per_hour: int | None = None


class Door:
    """`shared_keys` always open it. `local_keys` open it only from this machine, until there are analysts."""

    def __init__(
        self, host: str, shared_keys: Collection[str] = (), local_keys: Collection[str] = ()
    ) -> None:
        self._is_local = is_loopback(host)
        self._shared = {digest_of(key) for key in shared_keys if key}
        self._local = {digest_of(key) for key in local_keys if key and self._is_local}
        self._indexed: KeyConfig | None = None
        self._names: dict[str, str] = {}  # of that config's analysts, by digest

    def has_keys(self, config: KeyConfig) -> bool:
        return bool(self._shared or self._local or config.analysts)

    def needs_key(self, config: KeyConfig) -> bool:
        return self.has_keys(config) or not self._is_local

    def admit(self, request: Request, config: KeyConfig) -> Caller:
        if not self.needs_key(config):
            return _keyless_caller(request)
        digest = digest_of(bearer_token(request.headers.get("Authorization", "")))
        if name := self._names_in(config).get(digest):
            analyst = config.analysts[name]
            if analyst.revoked:
                raise _unauthorized("this API key was revoked; ask the verifier's operator for a new one")
            return Caller(name, None if analyst.texts_per_hour == "unlimited" else analyst.texts_per_hour)
        opens_locally = digest in self._local and not config.analysts and not _is_relayed(request)
        if digest in self._shared or opens_locally:
            return Caller("(shared key)")
        raise _unauthorized("the API key is missing or wrong")

    def _names_in(self, config: KeyConfig) -> dict[str, str]:
        if config is not self._indexed:
            self._names = names_by_digest(config.analysts)
            self._indexed = config
        return self._names


def _keyless_caller(request: Request) -> Caller:
    # Else a web page could reach this port under its own name, by DNS rebinding.
    if not is_loopback(request.url.hostname or ""):
        raise HTTPException(403, "without an API key, the verifier answers only at a loopback address")
    if _is_relayed(request):
        raise _unauthorized(
            "a request through a proxy or from another site needs an API key, and the verifier has none; "
            "its operator can run `dipmark analysts add NAME`"
        )
    return Caller("(loopback)")


def _is_relayed(request: Request) -> bool:
    """Whether it shows a sign of a proxy. A proxy on this machine connects from loopback, as a user does."""
    headers = request.headers
    says_so = any(name.startswith(_PROXY_HEADERS) for name in headers)
    is_http_1_0 = request.scope["http_version"] == "1.0"
    # A browser names the site that it shows, and a proxy may have rewritten only the Host.
    is_from_other_site = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    # nginx writes these two together, whatever its client sent. urllib also closes, but says so last.
    is_like_nginx = any(
        name == "host" and following == ("connection", "close")
        for (name, _), following in pairwise(headers.items())
    )
    return says_so or is_http_1_0 or is_from_other_site or is_like_nginx


def _unauthorized(cause: str) -> HTTPException:
    return HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})
