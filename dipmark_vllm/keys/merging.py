"""What a file that is not whole may change in the config that is in force."""

from collections.abc import Collection
from typing import TypeVar

from dipmark_vllm.keys.config import Analyst, Key, KeyConfig, Tenant
from dipmark_vllm.keys.losses import Ended, listed_digests
from dipmark_vllm.keys.pieces import SECTIONS, Place, Tables

Holder = TypeVar("Holder", Tenant, Analyst)


def narrowed(config: KeyConfig, ended: Ended, tables: Tables, is_complete: bool) -> KeyConfig:
    """`config`, less every right that the file's `tables` take away. It gains none.

    Unless they are complete, a table that is not among them may only have been unreadable.
    """

    def narrow(section: str, holders: dict[str, Holder]) -> dict[str, Holder]:
        return {
            name: _narrowed_holder(holder, (section, name), tables, ended, is_complete)
            for name, holder in holders.items()
        }

    keys = {key_id: _narrowed_key(key, key_id, ended) for key_id, key in config.keys.items()}
    return config.model_copy(
        update={
            "keys": keys,
            "active": [key_id for key_id in config.active if not keys[key_id].retired],
            "tenants": narrow("tenants", config.tenants),
            "analysts": narrow("analysts", config.analysts),
        }
    )


def _narrowed_key(key: Key, key_id: str, ended: Ended) -> Key:
    if key_id not in ended.keys:
        return key
    reason = "leaked" if key_id in ended.leaked_keys else key.retired_reason
    return key.model_copy(update={"retired": True, "retired_reason": reason})


def _narrowed_holder(holder: Holder, place: Place, tables: Tables, ended: Ended, is_complete: bool) -> Holder:
    revoked = holder.model_copy(update={"revoked": True})
    if holder.revoked or (place in ended.holders and not ended.is_renewed(holder)):
        return revoked
    table = tables.get(place)
    if table is None:
        return revoked if is_complete else holder
    if table.get("revoked") is True:
        return revoked
    if not isinstance(table.get("api_key_sha256"), list):
        is_cut_short = is_complete and bool(holder.api_key_sha256)
        return revoked if is_cut_short else holder
    listed = listed_digests(table)
    is_older_copy = not ended.digests.isdisjoint(listed)
    kept = [digest for digest in holder.api_key_sha256 if is_older_copy or digest in listed]
    valid = [digest for digest in kept if digest not in ended.digests]
    return holder.model_copy(update={"api_key_sha256": valid})


def with_edit(config: KeyConfig, before: KeyConfig, after: KeyConfig, lost: Collection[Place]) -> KeyConfig:
    """`config`, with what changed from `before` to `after`, outside the tables that are `lost`."""
    settings = KeyConfig.model_fields.keys() - {*SECTIONS, "active", *(section for section, _ in lost)}
    update = {
        name: getattr(after, name) for name in settings if getattr(after, name) != getattr(before, name)
    }
    for section in SECTIONS:
        earlier = getattr(before, section)
        update[section] = getattr(config, section) | {
            name: table
            for name, table in getattr(after, section).items()
            if table != earlier.get(name) and (section, name) not in lost
        }
    # A key may name a tenant that only the older copy knew.
    unknown = {key.tenant for key in update["keys"].values()} - {None, *update["tenants"]}
    update["tenants"] |= {name: Tenant(revoked=True) for name in unknown}
    was_active = set(before.active)
    activated = [
        key_id
        for key_id in after.active
        if key_id not in was_active and key_id in update["keys"] and ("keys", key_id) not in lost
    ]
    by_seat = {_seat(update["keys"][key_id]): key_id for key_id in (*config.active, *activated)}
    return config.model_copy(update={**update, "active": list(by_seat.values())})


def _seat(key: Key) -> tuple[str, str | None]:
    return key.tokenizer_fingerprint or key.tokenizer, key.tenant
