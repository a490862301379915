"""Adding tenants and analysts to a config, and giving and revoking their API keys."""

from pathlib import Path
from typing import Any, Literal

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.access import digest_of, new_api_key
from dipmark_vllm.keys.config import Policy, RateLimit
from dipmark_vllm.keys.editing import Draft, editing
from dipmark_vllm.keys.edits import NewKey, add_keys_to, check_name

Section = Literal["tenants", "analysts"]


def add_tenant(path: Path, name: str, policy: Policy | None, *, own_key: bool) -> tuple[str, list[str]]:
    """Returns the tenant's API key, which is stored nowhere, and the ids of its new keys."""
    with editing(path) as (config, draft):
        api_key = _add(draft, "tenants", name, {} if policy is None else {"policy": policy})
        key_ids = add_keys_to(config, draft, None, NewKey(tenant=name), activate=True) if own_key else []
    return api_key, key_ids


def add_analyst(path: Path, name: str, texts_per_hour: RateLimit) -> str:
    """Returns the analyst's API key, which is stored nowhere."""
    with editing(path) as (_, draft):
        return _add(draft, "analysts", name, {"texts_per_hour": texts_per_hour})


def set_rate_limit(path: Path, name: str, texts_per_hour: RateLimit) -> None:
    with editing(path) as (_, draft):
        _require_name(draft, "analysts", name)
        draft.table("analysts", name)["texts_per_hour"] = texts_per_hour


def renew(path: Path, section: Section, name: str, *, keep_old: bool) -> str:
    """Returns a new API key for a tenant or an analyst. A probe's stays valid, unless it was revoked."""
    api_key = new_api_key()
    with editing(path) as (_, draft):
        _require_name(draft, section, name)
        table = draft.table(section, name)
        was_revoked = table.get("revoked", False)
        valid = [] if was_revoked else table.get("api_key_sha256", [])
        kept = [digest for digest in valid if keep_old or digest in table.get("probe_sha256", [])]
        table["api_key_sha256"] = [*kept, digest_of(api_key)]
        if was_revoked:
            del table["revoked"]
    return api_key


def add_probe(path: Path, name: str, *, keep_old: bool) -> str:
    """Returns a new API key of that tenant, marked as a probe's."""
    api_key = new_api_key()
    with editing(path) as (config, draft):
        _require_name(draft, "tenants", name)
        tenant = config.tenants[name]
        if tenant.revoked:
            raise ConfigError(f"{name} is revoked. `dipmark tenants renew {name}` lets it in again.")
        kept = [digest for digest in tenant.api_key_sha256 if keep_old or digest not in tenant.probe_sha256]
        table = draft.table("tenants", name)
        table["api_key_sha256"] = [*kept, digest_of(api_key)]
        table["probe_sha256"] = [*(each for each in kept if each in tenant.probe_sha256), digest_of(api_key)]
    return api_key


def revoke(path: Path, section: Section, name: str) -> None:
    """The table stays, so that a server whose last holder is revoked does not become open to all."""
    with editing(path) as (_, draft):
        _require_name(draft, section, name)
        draft.set_flag(section, name, "revoked")


def _add(draft: Draft, section: Section, name: str, fields: dict[str, Any]) -> str:
    check_name(name, "A name")
    if draft.has(section, name):
        raise ConfigError(f"{name} is there already. `dipmark {section} renew {name}` gives a new API key.")
    api_key = new_api_key()
    # The digest goes last, so that a table which is cut short lets no API key in.
    draft.add_table(section, name, {**fields, "api_key_sha256": [digest_of(api_key)]})
    return api_key


def _require_name(draft: Draft, section: Section, name: str) -> None:
    if not draft.has(section, name):
        raise ConfigError(f"Nobody has that name. `dipmark {section} list` shows the names.")
