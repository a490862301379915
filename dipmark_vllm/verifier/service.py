"""Detection over HTTP, and the page."""

import json
import logging
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from operator import length_hint
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from pydantic import BaseModel, TypeAdapter, ValidationError

from dipmark_vllm.detect import Detection, Detector
from dipmark_vllm.display import printable
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.verifier import paths, report
from dipmark_vllm.verifier.analysts import Caller
from dipmark_vllm.verifier.intake import Intake, stop_if
from dipmark_vllm.verifier.queries import Job, Query, Submission, first_problem, parse_job
from dipmark_vllm.verifier.section import Section, now
from dipmark_vllm.verifier.signing import claims_of
from dipmark_vllm.verifier.state import Verifier
from dipmark_vllm.verifier.summary import Row, Summary

logger = logging.getLogger("dipmark.verifier")

_SMALL_BYTES = 1 << 20
_SMALL_BYTES_WITH_MODEL = 1 << 15
_NO_STORE = {"Cache-Control": "no-store"}
_CANNOT_SIGN = "a pool, or a text with formatting, cannot be signed; upload the file itself"
_ROWS = TypeAdapter(list[Row])


class Failure(BaseModel):
    error: str


class Results(BaseModel):
    results: list[Detection | Failure]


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
        401: {"description": "The API key is missing or wrong"},
        403: {"description": "Per-token evidence is off"},
        413: {"description": "Past a size limit"},
        429: {"description": "Past the analyst's rate limit"},
        503: {"description": "Busy"},
    },
}


class _Check:
    """One request's work, which runs on a worker thread."""

    def __init__(self, verifier: Verifier, caller: Caller, job: Job, abandoned: threading.Event) -> None:
        self._verifier = verifier
        self._job = job
        self._abandoned = abandoned
        self._detector = _narrowed(verifier.keys.current.detector, job.options.keys)
        self._key_ids = [key.id for key in self._detector.keys]
        if job.options.detail == "tokens" and not verifier.allow_tokens:
            raise HTTPException(
                403, "per-token evidence discloses key bits, and the operator has not turned it on"
            )
        verifier.door.charge(caller, [length_hint(each.record.text) for each in job.submissions])

    def as_json(self) -> Any:
        if self._job.options.sign and self._verifier.signer is None:
            raise DipmarkError(
                "this verifier has no signing key; its operator can name one with --signing-key"
            )
        answers = [self._answer(submission, result) for submission, result in self._results()]
        if not self._job.is_single:
            return {"results": answers}
        if "error" in answers[0]:
            raise DipmarkError(answers[0]["error"])
        return answers[0]

    def as_sections(self) -> Any:
        sections = []
        for submission, result in self._results():
            record = submission.record
            if self._job.is_single:
                record = replace(record, source="Pasted text")
            anchor = f"r{secrets.token_hex(6)}"
            signed = self._signed(submission, result)
            section = Section(record, result, self._key_ids, now(), anchor, signed, self._job.is_single)
            sections.append({"html": report.section_html(section), "row": asdict(section.row)})
        return {"sections": sections}

    def _results(self) -> Iterator[tuple[Submission, Detection]]:
        submissions = self._job.submissions
        results = self._detector.detect_many(
            (each.record.text for each in submissions), self._job.options.detail
        )
        for pair in zip(submissions, results, strict=True):
            stop_if(self._abandoned)
            yield pair

    def _answer(self, submission: Submission, result: Detection) -> dict[str, Any]:
        answer = result.to_dict()
        if self._job.options.sign and result.error is None:
            signed = self._signed(submission, result)
            answer = answer | {"signed": signed} if signed else {"error": _CANNOT_SIGN}
        record = submission.record
        if self._job.is_upload:
            return record.label() | answer
        return answer if record.id is None else {"id": record.id} | answer

    def _signed(self, submission: Submission, result: Detection) -> str | None:
        signer = self._verifier.signer
        if (
            signer is None
            or submission.sha256 is None
            or result.error is not None
            or not self._job.options.sign
        ):
            return None
        claims = claims_of(submission.record, result, submission.sha256, self._key_ids)
        if self._job.is_upload:  # these choose which of a file's words are read
            claims["reading"] = self._job.options.model_dump(include={"text_field", "id_field", "encoding"})
        return signer.sign(claims)


def verifier_app(verifier: Verifier) -> FastAPI:
    # No Swagger UI, which would run another host's script beside the API key.
    app = FastAPI(title="DiPmark verifier", version="1", docs_url=None, redoc_url=None)
    intake = Intake()

    async def serve(request: Request, work: Callable[[Caller, bytes, threading.Event], Response]) -> Response:
        """Admit the caller, queue the work, and log who asked. The log holds no text and no file's name."""
        loaded = verifier.keys.current
        name, status = "(unknown)", 500
        try:
            caller = verifier.door.admit(request, loaded.config)
            name = caller.name
            largest_small = _SMALL_BYTES_WITH_MODEL if loaded.detector.has_model else _SMALL_BYTES
            try:
                response = await intake.run(request, largest_small, lambda *given: work(caller, *given))
            except DipmarkError as error:
                raise HTTPException(400, printable(error)) from None
            status = response.status_code
            return response
        except HTTPException as error:
            status = error.status_code
            raise
        finally:
            logger.info("analyst=%s path=%s status=%d", name, request.scope["route"].path, status)

    async def check(request: Request, render: Callable[[_Check], Any]) -> Response:
        def work(caller: Caller, body: bytes, abandoned: threading.Event) -> Response:
            job = parse_job(body, request.headers.get("content-type", ""))
            return _json(render(_Check(verifier, caller, job, abandoned)))

        return await serve(request, work)

    @app.post(paths.DETECT, **_DESCRIPTION)
    async def detect(request: Request) -> Response:
        """Check one text, a batch, or uploaded files. A bad record gets `error`, and the rest go on."""
        return await check(request, _Check.as_json)

    @app.post(paths.REPORT, include_in_schema=False)
    async def sections(request: Request) -> Response:
        return await check(request, _Check.as_sections)

    @app.post(paths.SUMMARY, include_in_schema=False)
    async def summary(request: Request) -> Response:
        return await serve(request, lambda _, body, __: _summary(body))

    @app.get(paths.KEYS)
    async def keys(request: Request) -> dict[str, Any]:
        """The ids of the keys that are tried."""
        loaded = verifier.keys.current
        verifier.door.admit(request, loaded.config)
        return {"keys": [key.id for key in loaded.detector.keys]}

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
        loaded = verifier.keys.current
        html = report.verifier_page(
            nonce,
            needs_key=verifier.door.needs_key(loaded.config),
            allow_tokens=verifier.allow_tokens,
            has_model=loaded.detector.has_model,
        )
        return HTMLResponse(html, headers={"Content-Security-Policy": policy, **_NO_STORE})

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> str:
        """In Prometheus's format: whether a broken config has left the last good one in force."""
        return (
            f"# TYPE dipmark_config_broken gauge\ndipmark_config_broken {int(bool(verifier.keys.problem))}\n"
        )

    return app


def _narrowed(detector: Detector, key_ids: list[str]) -> Detector:
    if unknown := set(key_ids) - {key.id for key in detector.keys}:
        raise DipmarkError(f"there is no key {min(unknown)!r:.80}")
    return (
        replace(detector, keys=tuple(key for key in detector.keys if key.id in key_ids))
        if key_ids
        else detector
    )


def _summary(body: bytes) -> Response:
    try:
        return HTMLResponse(report.summary_html(Summary(_ROWS.validate_json(body))), headers=_NO_STORE)
    except ValidationError as error:
        raise DipmarkError(first_problem(error)) from None


def _json(answer: Any) -> Response:
    return Response(
        json.dumps(answer, separators=(",", ":")), media_type="application/json", headers=_NO_STORE
    )
