"""The front end's keyring, which follows the config, and uses no key before every engine holds it."""

import asyncio
from typing import Any

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import CONFIG_VARIABLE, config_path
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.watch import POLL_SECONDS, Watched
from dipmark_vllm.plugin import vllm_internals
from dipmark_vllm.plugin.engine_keys import PROOF_METHOD, served_tokenizer
from dipmark_vllm.plugin.front import metrics
from dipmark_vllm.plugin.startup import logger

_SAME_CONFIG = f"Start every node with `dipmark serve`, or with {CONFIG_VARIABLE} naming the same key config."


class LiveKeys:
    def __init__(self, engine_client: Any) -> None:
        self._engine_client = engine_client
        tokenizer = served_tokenizer(engine_client.vllm_config)
        self._wanted = Watched(config_path(), tokenizer.keyring)
        self._wanted.current.require_active(tokenizer.name)
        self._held: set[str] = set()  # by every engine
        self.keyring: Keyring = self._wanted.current

    async def require_proof(self) -> None:
        try:
            await self._ask_engines()
        except Exception as error:
            raise DipmarkError(
                f"An engine cannot show that it holds the keys ({error}). {_SAME_CONFIG}"
            ) from None
        if lacking := self._lacking():
            raise DipmarkError(
                f"An engine does not hold key {', '.join(lacking)}, so it would serve unmarked "
                f"text. {_SAME_CONFIG}"
            )

    async def follow(self) -> None:
        proof: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if await asyncio.to_thread(self._wanted.refresh):
                self._report_change()
            self._apply()
            # In a task of its own, so that a stuck engine cannot hold up a retirement.
            if self._lacking() and (proof is None or proof.done()):
                proof = asyncio.create_task(self._try_proof())

    def _report_change(self) -> None:
        metrics.CONFIG_BROKEN.set(self._wanted.problem is not None)
        if self._wanted.problem:
            logger.error("DiPmark keeps the last good key config. %s", self._wanted.problem)
        else:
            logger.info(
                "DiPmark reloaded the key config. Active: %s.",
                ", ".join(self._wanted.current.active.values()),
            )

    async def _try_proof(self) -> None:
        try:
            await self._ask_engines()
        except Exception as error:
            logger.warning("DiPmark could not ask the engines for their keys: %s", error)
        self._apply()

    async def _ask_engines(self) -> None:
        answers = await vllm_internals.ask_every_worker(self._engine_client, PROOF_METHOD)
        self._held = set.intersection(*map(set, answers))

    def _apply(self) -> None:
        self.keyring = self._wanted.current.limited_to(self._held, self.keyring)
        metrics.KEYS_PENDING.set(len(self._lacking()))

    def _lacking(self) -> list[str]:
        keys = self._wanted.current.keys
        return [key_id for key_id, key in keys.items() if key.draw_fingerprint not in self._held]
