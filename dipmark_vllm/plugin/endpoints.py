"""Our routes on vLLM's server. vLLM loads an endpoint plugin only if VLLM_PLUGINS names it."""

import os
from argparse import Namespace
from typing import Any

from fastapi import FastAPI, HTTPException
from starlette.datastructures import State

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.plugin.served import ServedKeys, served_keys


class Endpoints:
    """`GET /v1/watermark`, and the metrics."""

    name = "dipmark"
    required_tasks = ("generate", "transcription")

    def __init__(self) -> None:
        self._served: ServedKeys | None = None

    def attach_router(self, app: FastAPI) -> None:
        app.get("/v1/watermark")(self.watermark)

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        self._served = served_keys(engine_client.vllm_config)
        if self._served is not None:
            from dipmark_vllm.plugin.metrics import Meter

            engine_client.generate = Meter(engine_client.generate, self._served)

    async def watermark(self) -> dict[str, str]:
        """The policy and the active key. Compare `key_fingerprint` with `dipmark keys list`."""
        if self._served is None:
            raise HTTPException(404, "This server was started without a key config, and marks nothing.")
        key = self._served.keys[self._served.active]
        return {
            "policy": self._served.policy,
            "key_id": self._served.active,
            "scheme": key.scheme,
            "key_fingerprint": key.fingerprint,
        }


class DetectorEndpoints:
    """The verifier's routes. Off unless named: a detector helps whoever can reach it scrub the mark."""

    name = "dipmark_detector"
    required_tasks = None

    def attach_router(self, app: FastAPI) -> None:
        from dipmark_vllm.detect import Detector
        from dipmark_vllm.verifier.client import is_loopback
        from dipmark_vllm.verifier.service import detection_router

        args = app.state.args
        if not (args.api_key or os.environ.get("VLLM_API_KEY") or is_loopback(args.host or "")):
            raise DipmarkError("The detector needs --api-key or VLLM_API_KEY on any address but loopback.")
        app.include_router(detection_router(Detector.from_config(None)))

    async def init_state(self, engine_client: Any, state: State, args: Namespace) -> None:
        pass
