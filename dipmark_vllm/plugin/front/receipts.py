"""The middleware that tells who is asking, and puts a receipt on every response that generates.

vLLM sends a stream's headers before it has looked at the request. So they are held back until the engine
has accepted it, which takes no longer than validation does.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding.decision import Outcome, Refusal
from dipmark_vllm.plugin.front.access import Access
from dipmark_vllm.plugin.front.calls import Call, current_call
from dipmark_vllm.plugin.vllm_internals import routes

_CLOSE_SOCKET = {"type": "websocket.close", "code": 1008}
_RECEIPT_HEADERS = "X-Dipmark-Outcome, X-Dipmark-Reason, X-Dipmark-Key, X-Dipmark-Raised"
_BACKGROUND_SECONDS = 10  # that a background response waits for its request to be looked at
_ERROR_TYPES = {400: "invalid_request_error", 401: "authentication_error", 403: "permission_error"}
_VLLMS_ERROR = Refusal("error", "vLLM answered with an error of its own.")

RecordRefusal = Callable[[Call, Refusal], None]


class Receipts:
    def __init__(
        self,
        app: ASGIApp,
        keyring: Callable[[], Keyring],
        record_refusal: RecordRefusal,
        operator_keys: Sequence[str],
    ) -> None:
        self._app = app
        self._keyring = keyring
        self._record_refusal = record_refusal
        self._operator_keys = operator_keys
        self._access = Access(operator_keys)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope.get("method") == "OPTIONS":
            return await self._app(scope, receive, send)
        call = Call(self._keyring(), get_route_path(scope))
        refusal = self._admit(call, scope) if call.keyring.config.tenants else None
        current_call.set(call)  # each request has its own task, and so its own context
        if scope["type"] != "http":
            is_let_in = refusal is None
            return await (self._app(scope, receive, send) if is_let_in else send(_CLOSE_SOCKET))

        generates = scope["method"] == "POST" and routes.generates(call.path)
        response = _Response(call, send, generates, self._record_refusal)
        if refusal is not None:
            call.refuse(refusal)
            return await response.release()

        async def keep_body() -> Message:
            message = await receive()
            call.body.append(message.get("body", b""))
            return message

        is_upload = Headers(scope=scope).get("Content-Type", "").startswith("multipart/")
        try:
            await self._app(scope, receive if is_upload else keep_body, response.send)
        except Exception:
            # A handler may let the refusal escape from inside its stream.
            if call.refusal is None or response.is_passing:
                raise
            await response.release()
        finally:
            response.stop_waiting()

    def _admit(self, call: Call, scope: Scope) -> Refusal | None:
        sender = self._access.identify(Headers(scope=scope), call.keyring.config)
        call.tenant, call.sender_refusal = sender.tenant, sender.refusal
        call.traffic = "probe" if sender.is_probe else "client"
        refusal = sender.refusal_at(call.path)
        # vLLM's own check comes next, and knows only its own keys.
        if sender.refusal is None and refusal is None and self._operator_keys:
            MutableHeaders(scope=scope)["Authorization"] = f"Bearer {self._operator_keys[0]}"
        return refusal


class _Response:
    """Holds a response's first messages until its receipt is known."""

    def __init__(self, call: Call, send: Send, generates: bool, record_refusal: RecordRefusal) -> None:
        self._call = call
        self._send = send
        self._generates = generates
        self._record_refusal = record_refusal
        self._held: list[Message] = []
        self._releasing = asyncio.Lock()
        self._waiter: asyncio.Task[None] | None = None
        self.is_passing = False
        self._has_started = False

    def send(self, message: Message) -> Awaitable[None]:
        """Not a coroutine, because every streamed token passes through here."""
        return self._send(message) if self.is_passing else self._hold(message)

    async def _hold(self, message: Message) -> None:
        self._held.append(message)
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        may_yet_generate = self._generates and not self._call.settled.is_set()
        if not may_yet_generate:
            await self.release()
        elif is_last:
            await self._wait_for_background_work()
            await self.release()
        elif self._waiter is None:
            self._waiter = asyncio.create_task(self._release_when_settled())

    def stop_waiting(self) -> None:
        if self._waiter is not None:
            self._waiter.cancel()

    async def _send_refusal(self, headers: list[tuple[bytes, bytes]]) -> None:
        refusal = self._call.refusal
        assert refusal is not None
        self._has_started = True
        # Both OpenAI's clients and Anthropic's read this form.
        error = {
            "message": str(refusal),
            "type": _ERROR_TYPES.get(refusal.status, "api_error"),
            "code": refusal.status,
        }
        body = json.dumps({"type": "error", "error": {**error, "param": None}}).encode()
        start = {"type": "http.response.start", "status": refusal.status, "headers": headers}
        MutableHeaders(scope=start).update(
            {"Content-Type": "application/json", "Content-Length": str(len(body))}
        )
        self._add_receipt(start)
        await self._send(start)
        await self._send({"type": "http.response.body", "body": body})

    async def _wait_for_background_work(self) -> None:
        """A background response is answered first, and generated afterwards."""
        if self._held[0]["status"] == 200 and self._call.is_background():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._call.settled.wait(), _BACKGROUND_SECONDS)

    async def _release_when_settled(self) -> None:
        await self._call.settled.wait()
        await self.release()

    async def release(self) -> None:
        async with self._releasing:
            if self._call.refusal is not None and not self.is_passing:
                if not self._has_started:
                    await self._send_refusal(list(self._held[0]["headers"]) if self._held else [])
                self._held.clear()
                return
            if not self._has_started:
                self._has_started = True
                self._add_receipt(self._held[0])
            while self._held:
                await self._send(self._held.pop(0))
            self.is_passing = True

    def _add_receipt(self, start: Message) -> None:
        was_to_generate = self._generates or bool(self._call.decisions)
        has_failed = was_to_generate and start["status"] >= 400
        refusal = self._call.refusal or (_VLLMS_ERROR if has_failed else None)
        if refusal is not None and was_to_generate:
            self._record_refusal(self._call, refusal)
        receipt = self._receipt(refusal)
        if receipt:
            headers = MutableHeaders(scope=start)
            headers.update(receipt)
            headers.append("Access-Control-Expose-Headers", _RECEIPT_HEADERS)

    def _receipt(self, refusal: Refusal | None) -> dict[str, str]:
        """A response that holds several replies lists each distinct value."""
        if refusal is not None:
            return {"X-Dipmark-Outcome": Outcome.REFUSED, "X-Dipmark-Reason": refusal.reason}
        decisions = self._call.decisions
        values: dict[str, list[str]] = {
            "X-Dipmark-Outcome": [decision.outcome for decision in decisions],
            "X-Dipmark-Reason": [decision.reason for decision in decisions],
            "X-Dipmark-Key": [decision.key_id for decision in decisions if decision.key_id],
            "X-Dipmark-Raised": [
                f"{name}={value:g}" for each in decisions for name, value in each.raised.items()
            ],
        }
        return {name: ", ".join(dict.fromkeys(listed)) for name, listed in values.items() if listed}
