"""What a config has lost since a process last saw it whole, by a cut or because it is an older copy."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from dipmark_vllm.keys.config import Analyst, Floor, Key, KeyConfig, Tenant
from dipmark_vllm.keys.pieces import SECTIONS, Place, Tables

_KEY_FIELDS = ("tenant", "scheme", "window", "layers", "alpha", "gamma", "tokenizer_fingerprint")
_HOLDER_FIELDS = ("policy", "texts_per_hour", "api_key_sha256", "probe_sha256")


@dataclass
class Ended:
    """What a process has seen revoked, replaced or retired. No file brings it back."""

    digests: set[str] = field(default_factory=set)
    holders: set[Place] = field(default_factory=set)  # until they are renewed
    keys: set[str] = field(default_factory=set)
    leaked_keys: set[str] = field(default_factory=set)

    def note_flags(self, tables: Tables) -> None:
        for (section, name), table in tables.items():
            if section == "keys" and table.get("retired") is True:
                self.keys.add(name)
                if table.get("retired_reason") == "leaked":
                    self.leaked_keys.add(name)
            elif section != "keys" and table.get("revoked") is True:
                self.holders.add((section, name))
                self.digests.update(listed_digests(table))

    def note_replacements(self, known: KeyConfig, tables: Tables) -> None:
        """The digests that a broken file no longer lists, unless it shows signs of being an older copy."""
        if not places_in(known) <= tables.keys():
            return
        listed = {place: listed_digests(tables[place]) for place in holders_in(known)}
        unrevoked = [place for place in listed if tables[place].get("revoked") is not True]
        if any(not self.digests.isdisjoint(listed[place]) for place in unrevoked):
            return
        for place, holder in holders_in(known).items():
            if listed[place]:
                self.digests |= set(holder.api_key_sha256).difference(listed[place])

    def note_edit(self, before: KeyConfig, after: KeyConfig) -> None:
        self.digests |= _digests_in(before) - _digests_in(after)
        self.holders -= {place for place, holder in holders_in(after).items() if self.is_renewed(holder)}

    def is_renewed(self, holder: Tenant | Analyst) -> bool:
        digests = holder.api_key_sha256
        return not holder.revoked and bool(digests) and self.digests.isdisjoint(digests)


def holders_in(config: KeyConfig) -> dict[Place, Tenant | Analyst]:
    return {
        **{("tenants", name): tenant for name, tenant in config.tenants.items()},
        **{("analysts", name): analyst for name, analyst in config.analysts.items()},
    }


def places_in(config: KeyConfig) -> set[Place]:
    return {(section, name) for section in SECTIONS for name in getattr(config, section)}


def listed_digests(table: dict[str, Any]) -> list[str]:
    """Those of a table that has not been validated."""
    listed = table.get("api_key_sha256")
    return [digest for digest in listed if isinstance(digest, str)] if isinstance(listed, list) else []


def losses(known: KeyConfig, ended: Ended, config: KeyConfig) -> dict[Place, str]:
    """Each table in which `config` has lost something that was `known` or has `ended`, and what it lost."""
    found = [
        *_lost_from_keys(known, config),
        *_lost_from_holders(known, config),
        *_brought_back(ended, config),
        *_lost_from_floors(known, config),
    ]
    return dict(reversed(found))  # a table's first loss explains its others


def _lost_from_keys(known: KeyConfig, config: KeyConfig) -> Iterator[tuple[Place, str]]:
    for key_id, before in known.keys.items():
        place = "keys", key_id
        key = config.keys.get(key_id)
        if key is None:
            yield place, f"key {key_id} is missing"
        elif _secret_of(key) != _secret_of(before):
            yield place, f"key {key_id} has another secret"
        elif lost := _lost_fields(before, key, _KEY_FIELDS):
            yield place, f"key {key_id} has lost {lost}"


def _lost_from_holders(known: KeyConfig, config: KeyConfig) -> Iterator[tuple[Place, str]]:
    holders = holders_in(config)
    for place, before in holders_in(known).items():
        if place not in holders:
            yield place, f"{_title(place)} is missing, and counts as revoked"
        elif lost := _lost_fields(before, holders[place], _HOLDER_FIELDS):
            yield place, f"{_title(place)} has lost {lost}"


def _brought_back(ended: Ended, config: KeyConfig) -> Iterator[tuple[Place, str]]:
    for key_id, key in config.keys.items():
        if key_id in ended.keys and not key.retired:
            yield ("keys", key_id), f"key {key_id} was retired"
        elif key_id in ended.leaked_keys and key.retired_reason != "leaked":
            yield ("keys", key_id), f"key {key_id} was retired because it leaked"
    for place, holder in holders_in(config).items():
        if holder.revoked:
            continue
        if place in ended.holders and not ended.is_renewed(holder):
            yield place, f"{_title(place)} was revoked"
        elif not ended.digests.isdisjoint(holder.api_key_sha256):
            yield place, f"{_title(place)} has an API key that was revoked or replaced"


def _lost_from_floors(known: KeyConfig, config: KeyConfig) -> Iterator[tuple[Place, str]]:
    """Deleting a line may be meant, so it counts only where what takes its place lets more through."""
    if lost := _lost_fields(known.floor, config.floor, _loosened(known.floor, config.floor)):
        yield ("floor", ""), f"the floor has lost {lost}"
    for name in known.tenants.keys() & config.tenants.keys():
        loosened = _loosened(known.floor_of(name), config.floor_of(name))
        if lost := _lost_fields(known.tenants[name].floor, config.tenants[name].floor, loosened):
            yield ("tenants", name), f"the floor of tenant {name} has lost {lost}"


def _loosened(before: Floor, after: Floor) -> list[str]:
    is_looser = {
        "temperature": after.temperature < before.temperature,
        "top_p": after.top_p < before.top_p,
        "min_p": after.min_p > before.min_p,
    }
    return [name for name in is_looser if is_looser[name]]


def _lost_fields(before: BaseModel, after: BaseModel, names: Iterable[str]) -> str:
    """Those that are no longer written, where the default is not what they said."""
    unwritten = before.model_fields_set - after.model_fields_set
    lost = [name for name in names if name in unwritten and getattr(before, name) != getattr(after, name)]
    return " and ".join(lost)


def _secret_of(key: Key) -> str:
    return key.secret.get_secret_value().lower()


def _digests_in(config: KeyConfig) -> set[str]:
    return {digest for holder in holders_in(config).values() for digest in holder.api_key_sha256}


def _title(place: Place) -> str:
    section, name = place
    return f"{section.removesuffix('s')} {name}"
