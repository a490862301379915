"""Who may ask the verifier, and how much. Whoever can ask without limit can scrub or forge the mark."""

import math
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass

from fastapi import HTTPException, Request

from dipmark_vllm.connection import is_loopback
from dipmark_vllm.keys.access import bearer_token, digest_of, names_by_digest
from dipmark_vllm.keys.config import KeyConfig

CHARACTERS_A_TEXT = 20_000  # a longer text counts as several, or many questions could ride in one

_HOUR = 3600


@dataclass(frozen=True)
class Caller:
    name: str
    texts_per_hour: int | None = None


class Door:
    """`shared_keys` always open it. `local_keys` open it only on loopback, until there are analysts."""

    def __init__(
        self, host: str, shared_keys: Collection[str] = (), local_keys: Collection[str] = ()
    ) -> None:
        self._is_local = is_loopback(host)
        self._shared = {digest_of(key) for key in shared_keys if key}
        self._local = {digest_of(key) for key in local_keys if key and self._is_local}
        self._full_at: dict[str, float] = {}  # when each analyst's allowance will have grown back whole
        self._lock = threading.Lock()

    def has_keys(self, config: KeyConfig) -> bool:
        return bool(self._shared or self._local or config.analysts)

    def needs_key(self, config: KeyConfig) -> bool:
        return self.has_keys(config) or not self._is_local

    def admit(self, request: Request, config: KeyConfig) -> Caller:
        if not self.needs_key(config):
            # Else a web page could reach this port under its own name, by DNS rebinding.
            if not is_loopback(request.url.hostname or ""):
                raise HTTPException(
                    403, "without an API key, the verifier answers only at a loopback address"
                )
            return Caller("(loopback)")
        digest = digest_of(bearer_token(request.headers.get("Authorization", "")))
        if name := names_by_digest(config.analysts).get(digest):
            return Caller(name, config.analysts[name].texts_per_hour)
        if digest in self._shared or (digest in self._local and not config.analysts):
            return Caller("(shared key)")
        raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    def charge(self, caller: Caller, lengths: Collection[int]) -> None:
        """The allowance is an hour's texts, and grows back evenly."""
        if caller.texts_per_hour is None:
            return
        texts = sum(max(math.ceil(length / CHARACTERS_A_TEXT), 1) for length in lengths)
        limit = f"your limit of {caller.texts_per_hour:,} texts an hour"
        if texts > caller.texts_per_hour:
            raise HTTPException(413, f"this counts as {texts:,} texts, which is more than {limit}")
        with self._lock:
            now = time.monotonic()
            full_at = max(self._full_at.get(caller.name, now), now) + texts * _HOUR / caller.texts_per_hour
            wait = math.ceil(round(full_at - now - _HOUR, 3))
            if wait > 0:
                raise HTTPException(
                    429, f"you have reached {limit}; try again in {wait:,} s", {"Retry-After": str(wait)}
                )
            self._full_at[caller.name] = full_at
