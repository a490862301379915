"""The front end's keyring, which follows the config, and uses no key before every engine holds it."""

import asyncio
from collections.abc import Callable

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import CONFIG_VARIABLE, KeyConfig
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.keys.watch import POLL_SECONDS
from dipmark_vllm.plugin.deciding.keys import ModelKeys
from dipmark_vllm.plugin.front import metrics
from dipmark_vllm.plugin.log import logger
from dipmark_vllm.plugin.variables import PROOF_METHOD
from dipmark_vllm.plugin.vllm_internals.server import EngineClient

_SAME_CONFIG = f"Start every node with `dipmark serve`, or with {CONFIG_VARIABLE} naming the same key config."


class LiveKeys:
    """`problem_with` says why a config, though valid, does not suit this server."""

    def __init__(self, engine: EngineClient, problem_with: Callable[[KeyConfig], str | None]) -> None:
        self._engine = engine
        self._problem_with = problem_with
        self._wanted = ModelKeys(engine.config)
        self._held: set[str] = set()  # by every engine
        self.keyring: Keyring = self._wanted.keyring
        self._reported: tuple[KeyConfig, str | None] = self.keyring.config, None
        if problem := problem_with(self.keyring.config):
            raise DipmarkError(problem)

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
        taking_up: asyncio.Task[None] | None = None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if await asyncio.to_thread(self._wanted.refresh):
                self._apply()
            # In a task of its own, so that no tokenizer and no stuck engine can hold up a revocation.
            if taking_up is None or taking_up.done():
                taking_up = asyncio.create_task(self._take_up_new_keys())

    async def _take_up_new_keys(self) -> None:
        if not self._wanted.is_fitted:
            await asyncio.to_thread(self._wanted.fit)
            self._apply()
        self._report()
        if self._lacking():
            try:
                await self._ask_engines()
            except Exception as error:
                logger.warning("DiPmark could not ask the engines for their keys: %s", error)
            self._apply()

    async def _ask_engines(self) -> None:
        answers = await self._engine.ask_every_worker(PROOF_METHOD)
        self._held = set.intersection(*map(set, answers))

    def _apply(self) -> None:
        self.keyring = self._wanted.keyring.limited_to(self._held, self.keyring)
        metrics.KEYS_PENDING.set(len(self._lacking()))
        metrics.CONFIG_BROKEN.set(self._problem() is not None)

    def _report(self) -> None:
        config, problem = self.keyring.config, self._problem()
        if config is self._reported[0] and problem == self._reported[1]:
            return
        self._reported = config, problem
        if problem:
            logger.error("DiPmark cannot use all of the key config. %s", problem)
        else:
            active = ", ".join(self._wanted.keyring.active.values())
            logger.info("DiPmark reloaded the key config. Active: %.200s.", active)

    def _problem(self) -> str | None:
        return self._wanted.problem or self._problem_with(self.keyring.config)

    def _lacking(self) -> list[str]:
        keys = self._wanted.keyring.keys
        return [key_id for key_id, key in keys.items() if key.draw_fingerprint not in self._held]
