"""API keys of tenants and analysts. A config holds only their digests."""

import hashlib
import secrets
from collections.abc import Mapping

from dipmark_vllm.keys.config import Analyst, Tenant


def new_api_key() -> str:
    return f"dipmark-{secrets.token_urlsafe(32)}"


def digest_of(api_key: str) -> str:
    """A plain hash will do, as these keys are random and too long to guess."""
    return hashlib.sha256(api_key.encode()).hexdigest()


def names_by_digest(holders: Mapping[str, Tenant | Analyst]) -> dict[str, str]:
    return {digest: name for name, holder in holders.items() for digest in holder.api_key_sha256}


def bearer_token(authorization: str) -> str:
    """The API key in an Authorization header. It is empty where there is none."""
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
