"""Our parts of vLLM's HTTP server. vLLM loads an endpoint plugin only if VLLM_PLUGINS names it."""

import asyncio
import os
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fastapi import FastAPI, HTTPException
from starlette.datastructures import State
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from dipmark_vllm.audit.fingerprints import Fingerprinter
from dipmark_vllm.connection import VERIFIER_KEY_VARIABLE, api_key_in
from dipmark_vllm.errors import ConfigError
from dipmark_vllm.keys.config import config_path
from dipmark_vllm.plugin.front.access import STATUS_ROUTE, gateway_problem
from dipmark_vllm.plugin.front.calls import current_call
from dipmark_vllm.plugin.front.stored_replies import TenantStore
from dipmark_vllm.plugin.variables import (
    AUDIT_LOG_VARIABLE,
    AUDIT_SECRET_VARIABLE,
    NO_MODEL_VARIABLE,
    SIGNING_KEY_VARIABLE,
    is_configured,
)
from dipmark_vllm.plugin.vllm_internals import server
from dipmark_vllm.verifier import paths

if TYPE_CHECKING:
    from dipmark_vllm.plugin.front.live_keys import LiveKeys
    from dipmark_vllm.plugin.front.recorder import Fingerprinting, Recorder

_DETECTOR_PATHS = (paths.DETECT, paths.PLAIN_DETECT, paths.KEYS, paths.PUBLIC_KEYS)


class Endpoints:
    """Receipts, tenants, live keys, the metrics, the audit log, and `GET /v1/watermark`."""

    name = "dipmark"
    required_tasks = ("generate", "transcription")

    def __init__(self) -> None:
        self._keys: LiveKeys | None = None
        self._recorder: Recorder | None = None
        self._following: asyncio.Task[None] | None = None

    def attach_router(self, app: FastAPI) -> None:
        self._app = app
        app.get(STATUS_ROUTE)(self.watermark)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        if not is_configured():
            return
        # Imported only now, because metrics must be made after vLLM has set up its registry.
        from dipmark_vllm.audit.log import AuditLog
        from dipmark_vllm.plugin.front.gate import Gate
        from dipmark_vllm.plugin.front.live_keys import LiveKeys
        from dipmark_vllm.plugin.front.receipts import Receipts
        from dipmark_vllm.plugin.front.recorder import Recorder

        engine = server.EngineClient(engine_client)
        operator_keys = server.operator_keys(args)
        self._keys = keys = LiveKeys(engine, lambda config: gateway_problem(config, operator_keys))
        server.replace_response_stores(state, TenantStore)
        await keys.require_proof()
        audit_path = _path_in(AUDIT_LOG_VARIABLE)
        audit_log = None if audit_path is None else AuditLog(audit_path)
        self._recorder = Recorder(audit_log, keys.keyring, _fingerprinting(engine) if audit_log else None)
        gate = Gate(engine, lambda: keys.keyring, self._recorder)
        server.wrap_beam_searches(state, gate.beam_search)
        server.wrap_app(
            self._app,
            lambda inner: Receipts(inner, lambda: keys.keyring, gate.record_refusal, operator_keys),
        )

    async def start(self, state: State) -> None:
        if self._keys is not None:
            self._following = asyncio.create_task(self._keys.follow())

    async def stop(self, state: State) -> None:
        if self._following is not None:
            self._following.cancel()
        if self._recorder is not None:
            await asyncio.to_thread(self._recorder.close)

    async def watermark(self) -> dict[str, str]:
        """The caller's policy and active key. Compare `key_fingerprint` with `dipmark keys list`."""
        call = current_call.get()
        if call is None:
            raise HTTPException(404, "This server was started without a key config, and marks nothing.")
        try:
            key_id = call.keyring.choose(None, call.tenant)
        except ConfigError as error:
            raise HTTPException(503, str(error)) from None
        key = call.keyring.keys[key_id]
        status = {
            "policy": call.keyring.policy_of(call.tenant),
            "key_id": key_id,
            "scheme": key.scheme,
            "key_fingerprint": key.fingerprint,
        }
        return status if call.tenant is None else {**status, "tenant": call.tenant}


class DetectorEndpoints:
    """The verifier's routes. Off unless named: a detector helps whoever can reach it scrub the mark."""

    name = "dipmark_detector"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        self._app = app

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        from dipmark_vllm.plugin.front.engine_model import EngineModel, can_read
        from dipmark_vllm.verifier.analysts import Door
        from dipmark_vllm.verifier.service import verifier_app
        from dipmark_vllm.verifier.state import Verifier, log_to_stderr, open_signer

        log_to_stderr()
        model: EngineModel | Literal[False] = False
        if os.environ.get(NO_MODEL_VARIABLE) != "1" and engine_client is not None:
            engine = server.EngineClient(engine_client)
            model = EngineModel(engine) if can_read(engine) else False
        door = Door(
            server.listening_host(args),
            [api_key_in(VERIFIER_KEY_VARIABLE)],
            local_keys=server.operator_keys(args),
        )
        signer = open_signer(config_path(), _path_in(SIGNING_KEY_VARIABLE))
        verifier = Verifier(config_path(), door, model, signer)
        verifier.follow_config()
        detector = verifier_app(verifier)

        # These routes have their own door, so they bypass vLLM's API key, its tenants and its open CORS.
        def beside(inner: ASGIApp) -> ASGIApp:
            async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
                is_ours = scope["type"] == "http" and get_route_path(scope) in _DETECTOR_PATHS
                await (detector if is_ours else inner)(scope, receive, send)

            return dispatch

        server.wrap_app(self._app, beside)


def _fingerprinting(engine: server.EngineClient) -> "Fingerprinting | None":
    """It decodes whole replies, which adds no work to a stream, and covers those that are sent as ids."""
    secret = _path_in(AUDIT_SECRET_VARIABLE)
    if secret is None:
        return None
    fingerprinter, decode = Fingerprinter.load_or_create(secret), engine.decoder()
    return lambda replies: fingerprinter.sealed([decode(token_ids) for token_ids in replies])


def _path_in(variable: str) -> Path | None:
    return Path(os.environ[variable]) if os.environ.get(variable) else None
