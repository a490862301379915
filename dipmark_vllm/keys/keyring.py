"""The keys of one config that may mark one model's text, and the choice among them."""

import reprlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from dipmark_vllm.errors import ConfigError, TokenizerError
from dipmark_vllm.keys.config import Key, KeyConfig, Policy


@dataclass(frozen=True)
class Keyring:
    config: KeyConfig
    keys: dict[str, Key]  # made for this model, and not retired
    active: dict[str | None, str]  # a key id for each tenant that has one, and under None for everyone else
    sharing: frozenset[str] = frozenset()  # the tenants that marked with everyone's key when it was selected

    @classmethod
    def select(cls, config: KeyConfig, fits: Callable[[Key], bool] = lambda key: True) -> Self:
        """`fits` says whether a key was made for the model's tokenizer."""
        keys = {key_id: key for key_id, key in config.keys.items() if not key.retired and fits(key)}
        active: dict[str | None, str] = {}
        for key_id in filter(keys.__contains__, config.active):
            rival = active.setdefault(keys[key_id].tenant, key_id)
            if rival != key_id:
                raise ConfigError(
                    f"Several keys are active that could mark this model: {rival} and {key_id}."
                )
        return cls(config, keys, active, _sharing_tenants(config))

    def require_active(self, tokenizer: str) -> None:
        if self.active:
            return
        made_for = [f"{key_id} is for {self.config.keys[key_id].tokenizer}" for key_id in self.config.active]
        raise TokenizerError(
            f"No active key was made for the served tokenizer, {tokenizer}, so its text could not be "
            f"detected ({', '.join(made_for) or 'none is active'}). Add a key with "
            f"`dipmark keys rotate --tokenizer {tokenizer}`. If one was made for this very model, "
            f"run `dipmark keys repair --tokenizer {tokenizer}`."
        )

    def policy_of(self, tenant: str | None) -> Policy:
        own = None if tenant is None else self.config.tenants[tenant].policy
        return own or self.config.policy

    def choose(self, named: object = None, tenant: str | None = None) -> str:
        """The id of the key that was `named`, or else of the active one. Another tenant's is never given."""
        owner = self._owner_for(tenant)
        if named is None:
            if owner not in self.active:
                whose = "" if owner is None else f" of tenant {owner}"
                raise ConfigError(f"No key{whose} is active for this model.")
            return self.active[owner]
        # One message for every cause, so that it tells nobody which ids another tenant has.
        if not (isinstance(named, str) and named in self.keys and self.keys[named].tenant in (owner, tenant)):
            raise ConfigError(
                f"{reprlib.repr(named)} is not the id of a key that can mark this text: it is unknown, "
                "retired, another tenant's, or made for another tokenizer."
            )
        return named

    def limited_to(self, held: Collection[str], before: "Keyring") -> Self:
        """Only the keys whose `draw_fingerprint` every engine holds.

        Until a new active key is held, the one that was active `before` goes on, unless it is retired.
        """
        keys = {key_id: key for key_id, key in self.keys.items() if key.draw_fingerprint in held}
        active = {}
        for owner, wanted in self.active.items():
            for key_id in (wanted, before.active.get(owner)):
                if key_id in keys and keys[key_id].tenant == owner:
                    active[owner] = key_id
                    break
        still_sharing = before.sharing & (self.active.keys() - active.keys())
        return replace(self, keys=keys, active=active, sharing=self.sharing.union(still_sharing))

    def under(self, config: KeyConfig) -> Self:
        """These keys, less those that a newer `config` has retired or changed. It gains none."""
        keys = {
            key_id: key for key_id, key in self.keys.items() if _marks_alike(key, config.keys.get(key_id))
        }
        active = {owner: key_id for owner, key_id in self.active.items() if key_id in keys}
        return replace(self, config=config, keys=keys, active=active)

    def _owner_for(self, tenant: str | None) -> str | None:
        """A tenant shares everyone's key until it has had an active one of its own."""
        return tenant if tenant in self._owners and tenant not in self.sharing else None

    @cached_property
    def _owners(self) -> set[str | None]:
        return {key.tenant for key in self.config.keys.values()}


def _sharing_tenants(config: KeyConfig) -> frozenset[str]:
    active = set(config.active)
    owners = {key.tenant for key in config.keys.values()}
    once_active = {key.tenant for key_id, key in config.keys.items() if key.activated_at or key_id in active}
    return frozenset(
        name
        for name, tenant in config.tenants.items()
        if name not in (once_active if tenant.shared_key else owners)
    )


def _marks_alike(key: Key, newer: Key | None) -> bool:
    if newer is None or newer.retired:
        return False
    return (newer.draw_fingerprint, newer.tenant) == (key.draw_fingerprint, key.tenant)
