"""Detection over HTTP: routes for any FastAPI app, and the verifier, which adds a page and an API key."""

import json
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Self

from anyio import CapacityLimiter, to_thread
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dipmark_vllm.detect.batch import MAX_LENGTH, TOO_LONG
from dipmark_vllm.detect.detector import Detector
from dipmark_vllm.detect.result import Detail, Detection
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.verifier.client import DETECT_PATH, is_loopback
from dipmark_vllm.verifier.report import Section, report_section, verifier_page

MAX_BODY_BYTES = 64 << 20
MAX_TEXTS = 10_000
_LARGE_BODY_BYTES = 1 << 20


class Query(BaseModel):
    """Give exactly one of `text`, `token_ids` and `texts`."""

    model_config = ConfigDict(extra="forbid", strict=True)

    text: str | None = None
    token_ids: list[Any] | None = None
    texts: list[Any] | None = Field(None, description="A batch: each item is a text or a list of token ids.")
    detail: Detail | None = Field(None, description="Add the curve, or the curve and per-token evidence.")

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if [self.text, self.token_ids, self.texts].count(None) != 2:
            raise ValueError("give exactly one of text, token_ids and texts")
        return self

    @property
    def single(self) -> Any:
        return self.token_ids if self.text is None else self.text


class Failure(BaseModel):
    error: str


class Results(BaseModel):
    results: list[Detection | Failure]


def detection_router(detector: Detector, allow_tokens: bool = False) -> APIRouter:
    """`POST /v1/watermark/detect` and `/v1/watermark/report`. The app that mounts them guards them."""
    router = APIRouter(tags=["watermark"])
    # Large requests queue among themselves, so that small ones always find a thread.
    large, small = CapacityLimiter(1), CapacityLimiter(4)

    async def answer(request: Request, respond: Callable[[Query], Response]) -> Response:
        body = await _body(request)

        def work() -> Response:
            try:
                return respond(_query(body, allow_tokens))
            except DipmarkError as error:
                raise HTTPException(400, str(error)) from None

        return await to_thread.run_sync(work, limiter=large if len(body) > _LARGE_BODY_BYTES else small)

    def as_json(query: Query) -> Response:
        if query.texts is None:
            return JSONResponse(detector.detect(query.single, query.detail).to_dict())
        return JSONResponse(
            {"results": [each.to_dict() for each in detector.detect_many(query.texts, query.detail)]}
        )

    def as_html(query: Query) -> Response:
        if query.texts is not None:
            raise DipmarkError("a report is about one text")
        result = detector.detect(query.single, query.detail or "curve")
        return HTMLResponse(report_section(Section("", query.single, result)).encode(errors="replace"))

    # The body is read by hand, to stop at the limit and to parse it off the event loop.
    described: dict[str, Any] = {
        "openapi_extra": {
            "requestBody": {
                "required": True,
                "content": {"application/json": {"schema": Query.model_json_schema()}},
            }
        },
        "responses": {
            400: {"description": "Bad input"},
            403: {"description": "Per-token evidence is off"},
            413: {"description": "Past a size limit"},
        },
    }

    @router.post(DETECT_PATH, response_model=Detection | Results, **described)
    async def detect(request: Request) -> Response:
        """Check one text, or a batch, in which a bad record gets `error` and the rest go on."""
        return await answer(request, as_json)

    @router.post("/v1/watermark/report", response_class=HTMLResponse, **described)
    async def report(request: Request) -> Response:
        """Check one text, and answer with a fragment of HTML."""
        return await answer(request, as_html)

    return router


def verifier_app(detector: Detector, api_key: str | None = None, allow_tokens: bool = False) -> FastAPI:
    """Without `api_key` it answers only requests addressed to loopback."""

    async def check_key(
        given: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    ) -> None:
        if not given or not secrets.compare_digest(given.credentials.encode(), (api_key or "").encode()):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def check_host(request: Request) -> None:
        # Else a web page could reach this port under its own name, by DNS rebinding.
        if not is_loopback(request.url.hostname or ""):
            raise HTTPException(403, "without an API key, the verifier answers only at a loopback address")

    # No Swagger UI, which would run another host's script beside the API key.
    app = FastAPI(title="DiPmark verifier", version="1", docs_url=None, redoc_url=None)
    guard = Depends(check_key) if api_key else Depends(check_host)
    app.include_router(detection_router(detector, allow_tokens), dependencies=[guard])

    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        nonce = secrets.token_urlsafe()
        policy = (
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; img-src data:; "
            "connect-src 'self'; frame-ancestors 'none'"
        )
        return HTMLResponse(
            verifier_page(nonce, bool(api_key), allow_tokens), headers={"Content-Security-Policy": policy}
        )

    @app.get("/health")
    async def health() -> Response:
        return Response()

    return app


async def _body(request: Request) -> bytearray:
    too_large = HTTPException(413, f"the request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def _query(body: bytearray, allow_tokens: bool) -> Query:
    try:
        query = Query.model_validate(json.loads(body))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        raise DipmarkError(
            ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        ) from None
    except (ValueError, RecursionError) as error:
        raise DipmarkError(f"the body is not valid JSON: {error}") from None
    if query.detail == "tokens" and not allow_tokens:
        raise HTTPException(
            403, "per-token evidence discloses key bits, and the operator has not turned it on"
        )
    if len(query.texts or ()) > MAX_TEXTS:
        raise HTTPException(413, f"the batch has more than the limit of {MAX_TEXTS:,} texts")
    if len(query.single or ()) > MAX_LENGTH:
        raise HTTPException(413, TOO_LONG)
    return query
