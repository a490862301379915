"""One HTTP request, as the gate sees it from inside vLLM's handlers."""

import asyncio
import json
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dipmark_vllm.audit.log import Traffic
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding.decision import Decision, Refusal
from dipmark_vllm.plugin.deciding.policy import Caller
from dipmark_vllm.plugin.vllm_internals import routes

_CONTINUE = "continue_final_message"


@dataclass
class Call:
    keyring: Keyring  # as it stood on arrival, so that one response has one key
    path: str
    tenant: str | None = None
    traffic: Traffic = "client"
    sender_refusal: Refusal | None = None  # why its sender may not generate
    body: list[bytes] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    refusal: Refusal | None = None
    is_refusal_recorded: bool = False
    is_beam_search: bool = False  # so what reaches the engine are steps, and not replies
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # the engine has accepted it, or never will

    @property
    def caller(self) -> Caller:
        return Caller(self.tenant, self.sender_refusal, self.continues_a_reply, self.misplaced_argument)

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = self.refusal or refusal
        self.settled.set()

    def misplaced_argument(self) -> str | None:
        """One of ours at the top of the body, where vLLM would ignore it."""
        if b"dipmark" not in self._bytes:
            return None
        return next((name for name in self._fields if name.startswith("dipmark")), None)

    def is_background(self) -> bool:
        return bool(self._fields.get("background"))

    def continues_a_reply(self) -> bool:
        template_options = self._fields.get("chat_template_kwargs")
        if self._fields.get(_CONTINUE) or (
            isinstance(template_options, dict) and template_options.get(_CONTINUE)
        ):
            return True
        starts_a_turn = self._fields.get("add_generation_prompt", True) is True
        is_scored = "prompt_logprobs" in self._fields
        if routes.starts_a_turn_by_default(self.path) and (starts_a_turn or is_scored):
            return False
        return any(isinstance(turn, dict) and turn.get("role") == "assistant" for turn in self._last_turns())

    def _last_turns(self) -> Iterator[Any]:
        turns = self._fields.get("messages") or self._fields.get("input")
        if isinstance(turns, list) and turns:
            conversations = turns if isinstance(turns[0], list) else [turns]  # a batch has several
            yield from (each[-1] for each in conversations if isinstance(each, list) and each)

    @cached_property
    def _bytes(self) -> bytes:
        return b"".join(self.body)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(self._bytes)
        except (ValueError, RecursionError):
            return {}
        return fields if isinstance(fields, dict) else {}


current_call: ContextVar[Call | None] = ContextVar("dipmark_call", default=None)
