"""One request's work, which runs on a worker thread: read it, charge for it, check it and sign it."""

import logging
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any

from fastapi import HTTPException

from dipmark_vllm.detect import Detection, Detector
from dipmark_vllm.errors import ConfigError, DipmarkError
from dipmark_vllm.reading.record import Record
from dipmark_vllm.report import choices, pages, wording
from dipmark_vllm.report.section import Gatherer, Section, now
from dipmark_vllm.report.sharing import count_sharing, prints_of
from dipmark_vllm.verifier.allowance import Bill, cost_of
from dipmark_vllm.verifier.intake import stop_if
from dipmark_vllm.verifier.queries import Job, Submission
from dipmark_vllm.verifier.signing import claims_of
from dipmark_vllm.verifier.state import Verifier

logger = logging.getLogger("dipmark.verifier")

Signature = dict[str, str]

_CANNOT_SIGN = "a pool, or a text with formatting, cannot be signed; upload the file itself"
_NO_SIGNING_KEY = "the verifier has no signing key that it can read; tell its operator"
# The cause stays here, as it can name the server's folders and addresses.
_MODEL_FAILED = "the verifier's language model failed, so this was not checked or counted; try again later"


class Check:
    def __init__(self, verifier: Verifier, bill: Bill, job: Job, abandoned: threading.Event) -> None:
        self._signer = verifier.signer
        self._bill = bill
        self._job = job
        self._abandoned = abandoned
        self._detector = _narrowed(verifier.detector, job.options.keys)
        self._has_model = self._detector.has_model
        self._key_ids = [key.id for key in self._detector.keys]
        self._choice_warnings = [
            *choices.reading_warnings(job.reading),
            *choices.key_warnings(len(self._key_ids), len(verifier.config.keys)),
        ]
        if job.options.detail == "tokens" and not verifier.allow_tokens:
            raise HTTPException(
                403, "per-token evidence discloses key bits, and the operator has not turned it on"
            )

    def as_json(self) -> Any:
        if self._job.options.sign and self._signer is None:
            raise DipmarkError(
                "this verifier has no signing key; its operator can name one with --signing-key"
            )
        results = list(self._signed_results())
        if not self._job.is_single:
            count_sharing((record, result) for record, result, _ in results)
        answers = [self._answer(*each) for each in results]
        if not self._job.is_single:
            return {"results": answers}
        if error := answers[0].get("error"):
            raise HTTPException(503, error) if error == _MODEL_FAILED else DipmarkError(error)
        return answers[0]

    def as_plain_json(self) -> Any:
        """The whole result stays, so that nothing which qualifies `is_watermarked` is lost."""
        result = self.as_json()
        return {
            "score": result["z_score"],
            "num_scored_tokens": result["scored_tokens"],
            "is_watermarked": result["verdict"] == "watermarked",
            **result,
        }

    def as_sections(self) -> Any:
        sections: list[Section] = []
        gatherer = Gatherer(sections.append)
        for record, result, signature in self._signed_results():
            section = Section(
                replace(record, source="Pasted text") if self._job.is_single else record,
                _for_the_page(result),
                self._key_ids,
                now(),
                anchor=f"r{secrets.token_hex(6)}",
                signed=signature.get("signed"),
                is_pasted=self._job.is_single,
                signing_error=signature.get("signing_error") or signature.get("error"),
                prints=prints_of(record, result),
            )
            gatherer.add(section)
        gatherer.flush()
        shown = [
            {"html": pages.section_html(each, has_scripts=True), "row": asdict(each.row)} for each in sections
        ]
        return {"sections": shown}

    def _paid_submissions(self) -> list[Submission]:
        """Files are read no further than the allowance reaches, and only while someone waits."""
        submissions = []
        cost = 0
        is_upload = self._job.is_upload
        try:
            with closing(self._job.submissions):  # which ends a reader that is still at work
                for submission in self._job.submissions:
                    stop_if(self._abandoned)
                    if is_upload:
                        self._bill.require_more_than(cost)
                    submissions.append(submission)
                    cost += cost_of(submission.record.text, self._has_model)
            self._bill.settle(cost, forfeit_if_refused=is_upload)
        except HTTPException:
            if is_upload:
                self._bill.forfeit(cost)  # reading files is work, even if they get no verdict
            raise
        return submissions

    def _results(self) -> Iterator[tuple[Submission, Detection]]:
        submissions = self._paid_submissions()
        texts = [each.record.text for each in submissions]
        results = self._detector.detect_many(texts, self._job.options.detail)
        for submission, text, result in zip(submissions, texts, results, strict=True):
            stop_if(self._abandoned)
            # A batch finds all faults of the input before any model reads it.
            if result.error is not None and self._has_model and not self._detector.batch([text]).errors:
                logger.error("The model could not read a text. `dipmark detect --with-model` shows why.")
                self._bill.refund(cost_of(text, self._has_model))
                result = Detection.failure(_MODEL_FAILED)
            if result.model and PurePath(result.model).is_absolute():
                result.model = PurePath(result.model).name
            result.warnings = choices.warnings_for(result.verdict, result.warnings, self._choice_warnings)
            yield submission, result

    def _signed_results(self) -> Iterator[tuple[Record, Detection, Signature]]:
        """An author's result names the file's marked parts, so that it cannot pass for the whole file's."""
        results = list(self._results())
        marked_parts: dict[tuple[object, ...], list[str]] = defaultdict(list)
        for submission, result in results:
            if submission.record.part and result.verdict == "watermarked":
                marked_parts[submission.file].append(str(submission.record.part))
        for submission, result in results:
            record = submission.record
            elsewhere = [] if record.part else marked_parts.get(submission.file, [])
            is_signed = self._job.options.sign and result.error is None
            yield record, result, self._signature(submission, result, elsewhere) if is_signed else {}

    def _answer(self, record: Record, result: Detection, signature: Signature) -> dict[str, Any]:
        answer = signature if "error" in signature else result.to_dict() | signature
        if self._job.is_upload:
            return record.label() | answer
        return answer if record.id is None else {"id": record.id} | answer

    def _signature(self, submission: Submission, result: Detection, marked_parts: list[str]) -> Signature:
        """`signed`, or else `error` if the client is at fault, or `signing_error` if the verifier is."""
        if submission.sha256 is None:
            return {"error": _CANNOT_SIGN}
        if self._signer is None:
            return {"signing_error": _NO_SIGNING_KEY}
        claims = claims_of(submission.record, result, submission.sha256, self._key_ids)
        if self._job.is_upload:
            claims["reading"] = self._job.reading
            claims["marked_parts"] = list(dict.fromkeys(marked_parts))
        try:
            return {"signed": self._signer.sign(claims)}
        except ConfigError as error:
            logger.error("A result could not be signed. %s", error)
            return {"signing_error": _NO_SIGNING_KEY}


def _for_the_page(result: Detection) -> Detection:
    error = result.error and wording.without_terminal_remedy(result.error)
    return replace(result, error=error, warnings=list(map(wording.without_terminal_remedy, result.warnings)))


def _narrowed(detector: Detector, key_ids: list[str]) -> Detector:
    if not key_ids:
        return detector
    wanted = set(key_ids)
    if unknown := wanted - {key.id for key in detector.keys}:
        raise DipmarkError(f"there is no key {min(unknown)!r:.80}")
    return replace(detector, keys=tuple(key for key in detector.keys if key.id in wanted))
