"""Detection over HTTP, and the page."""

import json
import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import closing
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from pydantic import BaseModel, TypeAdapter, ValidationError

from dipmark_vllm.detect import Detection
from dipmark_vllm.detect.result import Verdict
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.facts import KeyList
from dipmark_vllm.report import pages
from dipmark_vllm.report.summary import Summary, SummaryRow, compared
from dipmark_vllm.verifier import paths
from dipmark_vllm.verifier.allowance import Bill, Ledger
from dipmark_vllm.verifier.check import Check
from dipmark_vllm.verifier.intake import MAX_BODY_BYTES, Intake
from dipmark_vllm.verifier.queries import PlainQuery, Query, first_problem, parse_job, parse_plain_job
from dipmark_vllm.verifier.state import Verifier

logger = logging.getLogger("dipmark.verifier")

_SMALL_BYTES = 1 << 20
_SMALL_BYTES_WITH_MODEL = 1 << 15
_NO_STORE = {"Cache-Control": "no-store"}
_ROWS = TypeAdapter(list[SummaryRow])


class Failure(BaseModel):
    error: str


class Results(BaseModel):
    results: list[Detection | Failure]


class PlainResult(BaseModel, extra="allow"):
    """The answer of vLLM's example detector. The other fields of a `Detection` come with it."""

    score: float
    p_value: float
    num_scored_tokens: int
    is_watermarked: bool
    verdict: Verdict
    warnings: list[str]


_FILES = {
    "type": "object",
    "properties": {"file": {"type": "array", "items": {"type": "string", "format": "binary"}}},
}
# The body is read by hand, to stop at the limit and to parse it off the event loop.
_DESCRIPTION: dict[str, Any] = {
    "response_model": Detection | Results,
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": Query.model_json_schema()},
                "multipart/form-data": {"schema": _FILES},
            },
        }
    },
    "responses": {
        400: {"description": "Bad input"},
        401: {"description": "The API key is missing, wrong or revoked"},
        403: {"description": "Per-token evidence is off"},
        413: {"description": "Past a size limit"},
        429: {"description": "Past the analyst's rate limit"},
        503: {"description": "Busy, or the model failed"},
    },
}
_PLAIN_BODY = {"required": True, "content": {"application/json": {"schema": PlainQuery.model_json_schema()}}}
_PLAIN_DESCRIPTION: dict[str, Any] = _DESCRIPTION | {
    "response_model": PlainResult,
    "openapi_extra": {"requestBody": _PLAIN_BODY},
}


def verifier_app(verifier: Verifier) -> FastAPI:
    # No Swagger UI, which would run another host's script beside the API key.
    app = FastAPI(title="DiPmark verifier", version="1", docs_url=None, redoc_url=None)
    intake = Intake()
    ledger = Ledger()

    async def serve(
        request: Request, work: Callable[[Bill, bytes, threading.Event], Response], is_free: bool = False
    ) -> Response:
        """Admit the caller, queue the work, and log who asked. The log holds no text and no file's name."""
        name, status = "(unknown)", 500
        try:
            caller = verifier.door.admit(request, verifier.config)
            name = caller.name
            largest_small = _SMALL_BYTES_WITH_MODEL if verifier.detector.has_model else _SMALL_BYTES
            try:
                with closing(Bill(None) if is_free else ledger.bill_for(caller)) as bill:
                    bill.reserve(int(request.headers.get("content-length", 0)))
                    response = await intake.run(request, largest_small, lambda *given: work(bill, *given))
            except DipmarkError as error:
                raise HTTPException(400, printable(error)) from None
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            logger.info("analyst=%s path=%s status=%d", name, request.scope["route"].path, status)

    async def check(request: Request, render: Callable[[Check], Any]) -> Response:
        def work(bill: Bill, body: bytes, abandoned: threading.Event) -> Response:
            job = parse_job(body, request.headers.get("content-type", ""), abandoned)
            return _json(render(Check(verifier, bill, job, abandoned)))

        return await serve(request, work)

    @app.post(paths.DETECT, **_DESCRIPTION)
    async def detect(request: Request) -> Response:
        """Check one text, a batch, or uploaded files. A bad record gets `error`, and the rest go on."""
        return await check(request, Check.as_json)

    @app.post(paths.PLAIN_DETECT, **_PLAIN_DESCRIPTION)
    async def plain_detect(request: Request) -> Response:
        """Check one text, for a client of vLLM's example detector."""

        def work(bill: Bill, body: bytes, abandoned: threading.Event) -> Response:
            return _json(Check(verifier, bill, parse_plain_job(body), abandoned).as_plain_json())

        return await serve(request, work)

    @app.post(paths.REPORT, include_in_schema=False)
    async def sections(request: Request) -> Response:
        return await check(request, Check.as_sections)

    @app.post(paths.SUMMARY, include_in_schema=False)
    async def summary(request: Request) -> Response:
        return await serve(request, lambda _, body, __: _summary(body), is_free=True)

    @app.get(paths.KEYS)
    async def keys(request: Request) -> dict[str, Any]:
        """The ids of the keys that are tried, and each one's fingerprint, scheme and state."""
        verifier.door.admit(request, verifier.config)
        key_ids = [key.id for key in verifier.detector.keys]
        return {"keys": key_ids, "details": KeyList.of(verifier.config, key_ids).keys}

    @app.get(paths.PUBLIC_KEYS)
    def public_keys() -> dict[str, Any]:
        """The public keys of signed results, earlier ones included."""
        return verifier.signer.public_keys() if verifier.signer else {"keys": []}

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        nonce = secrets.token_urlsafe()
        policy = (
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src data:; "
            "connect-src 'self'; form-action 'none'; base-uri 'none'; frame-ancestors 'none'"
        )
        html = pages.render(
            "verifier.html",
            "dipmark_vllm.verifier",
            nonce=nonce,
            limit_mb=MAX_BODY_BYTES >> 20,
            needs_key=verifier.door.needs_key(verifier.config),
            allow_tokens=verifier.allow_tokens,
            has_model=verifier.detector.has_model,
        )
        return HTMLResponse(html, headers={"Content-Security-Policy": policy, **_NO_STORE})

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> str:
        """In Prometheus's format: whether the config's file is not wholly in force."""
        return f"# TYPE dipmark_config_broken gauge\ndipmark_config_broken {int(verifier.is_broken)}\n"

    return app


def _summary(body: bytes) -> Response:
    try:
        return HTMLResponse(
            pages.summary_html(Summary(compared(_ROWS.validate_json(body)))), headers=_NO_STORE
        )
    except ValidationError as error:
        raise DipmarkError(first_problem(error)) from None


def _json(answer: Any) -> Response:
    return Response(
        json.dumps(answer, separators=(",", ":")), media_type="application/json", headers=_NO_STORE
    )
