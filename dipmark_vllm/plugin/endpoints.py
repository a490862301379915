"""Our routes on vLLM's server. vLLM loads an endpoint plugin only if VLLM_PLUGINS names it."""

from argparse import Namespace
from typing import Any

from fastapi import FastAPI, HTTPException
from starlette.datastructures import State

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
