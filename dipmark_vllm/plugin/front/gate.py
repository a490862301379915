"""The one door to the engine: every route's request is decided here, and its reply is recorded."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import RequestOutputKind

from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome, Refusal, final_decision, stamp
from dipmark_vllm.plugin.front.calls import Call, current_call
from dipmark_vllm.plugin.front.recorder import Entry, Recorder
from dipmark_vllm.plugin.vllm_internals.server import EngineClient, Generate, Outputs, adapter_in


class Gate:
    """Stands in for the engine client's `generate` and `add_request`. Outputs pass through unchanged."""

    def __init__(self, engine: EngineClient, keyring: Callable[[], Keyring], recorder: Recorder) -> None:
        self._model = engine.config.model_config.served_model_name
        self._keyring = keyring
        self._recorder = recorder
        self._generate, self._add_request = engine.intercept(self.generate, self.add_request)

    def generate(
        self, prompt: Any, sampling_params: SamplingParams, request_id: str, **options: Any
    ) -> Outputs:
        """Not a coroutine, so that the decision is made before a handler can start its response."""
        call = current_call.get() or Call(self._keyring(), "")
        model = adapter_in(options) or self._model
        try:
            decision = policy.decide(sampling_params, call.keyring, call.caller)
        except Refusal as refusal:
            call.refuse(refusal)
            self.record_refusal(call, refusal, request_id)
            raise VLLMValidationError(str(refusal)) from None
        call.decisions.append(decision)
        own_params = copy(sampling_params)
        stamp(own_params, replace(decision, is_final=True))
        outputs = self._generate(prompt, own_params, request_id, **options)
        is_delta = sampling_params.output_kind == RequestOutputKind.DELTA
        if call.is_beam_search:
            return outputs
        # No request can carry a final decision, so one that comes with it is the server's own.
        traffic = "server" if final_decision(sampling_params) else call.traffic
        entry = Entry(request_id, call.tenant, model, decision, call.keyring, traffic)
        return self._recorded(outputs, entry, is_delta)

    def beam_search(self, search: Generate, prompt: Any, request_id: str, **options: Any) -> Outputs:
        """Its steps are decided in `generate`, and only the beams that it returns are recorded."""
        outputs = search(prompt, request_id, **options)
        call = current_call.get()
        if call is None:
            return outputs
        call.is_beam_search = True
        model = adapter_in(options) or self._model
        decision = Decision(Outcome.UNMARKABLE, "beam_search")
        entry = Entry(request_id, call.tenant, model, decision, call.keyring, call.traffic)
        return self._recorded(outputs, entry, is_delta=False)

    async def add_request(self, request_id: str, *arguments: Any, **options: Any) -> Any:
        """vLLM's own validation happens in here, and a stream's headers wait for it."""
        call = current_call.get()
        if call is None or not call.decisions:  # it is not ours, or it pools and does not generate
            return await self._add_request(request_id, *arguments, **options)
        try:
            return await self._add_request(request_id, *arguments, **options)
        except (VLLMValidationError, ValueError) as error:
            call.refuse(Refusal("invalid", str(error)))
            self.record_refusal(call, Refusal("invalid", ""), request_id)
            raise
        finally:
            call.settled.set()

    def record_refusal(self, call: Call, refusal: Refusal, request_id: str | None = None) -> None:
        """Once for a call, however many of its prompts or beams are refused."""
        if call.is_refusal_recorded:
            return
        call.is_refusal_recorded = True
        decision = Decision(Outcome.REFUSED, refusal.reason)
        entry = Entry(request_id, call.tenant, self._model, decision, call.keyring, call.traffic)
        self._recorder.count(entry)
        self._recorder.finish(entry)

    async def _recorded(self, outputs: Outputs, entry: Entry, is_delta: bool) -> Outputs:
        # Arrays, because collecting or freeing long lists would stop the event loop.
        replies: dict[int, array[int]] = defaultdict(lambda: array("I"))
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if not replies:
                        self._recorder.count(entry)
                    for choice in output.outputs:
                        reply = replies[choice.index]
                        reply.extend(choice.token_ids if is_delta else choice.token_ids[len(reply) :])
                    yield output
        finally:
            if replies:
                self._recorder.finish(entry, replies)
