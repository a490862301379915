"""What a request to the verifier asks for: JSON, or files in a multipart form."""

import hashlib
import json
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import Any, Self

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from python_multipart.multipart import FormParser, parse_options_header

from dipmark_vllm.detect.exclusion import Exclusion
from dipmark_vllm.detect.result import Detail
from dipmark_vllm.detect.texts import MAX_LENGTH, TOO_LONG, Document, Pool
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.models import Prompt
from dipmark_vllm.reading import sandbox
from dipmark_vllm.reading.record import FieldNames, ReadingOptions, Record
from dipmark_vllm.verifier.intake import MAX_BODY_BYTES
from dipmark_vllm.verifier.signing import digest_of_text

MAX_TEXTS = 10_000


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Options(_Strict):
    detail: Detail | None = Field(None, description="Add the curve, or the curve and per-token evidence.")
    prompt: str | None = Field(None, description="The question that the texts answer, for a model to read.")
    exclude: str | None = Field(None, description="A text whose wording is taken out before scoring.")
    keys: list[str] = Field([], description="Try only these keys.")
    sign: bool = Field(False, description="Add `signed`, a compact JWS, to each result.")


class Query(Options):
    """Give exactly one of `text`, `token_ids` and `texts`."""

    text: str | None = None
    token_ids: list[Any] | None = None
    texts: list[Any] | None = Field(None, description="A batch of texts, lists of token ids, or objects.")

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if [self.text, self.token_ids, self.texts].count(None) != 2:
            raise ValueError("give exactly one of text, token_ids and texts")
        return self


class PlainQuery(BaseModel):
    """The request of vLLM's example detector, which ignores other fields."""

    text: str


class Form(Options):
    """The fields beside the files."""

    model_config = ConfigDict(strict=False)  # they all arrive as strings

    text_field: str = "text"
    id_field: str = "id"
    encoding: str | None = None


class _Item(_Strict):
    """An object in a batch."""

    model_config = ConfigDict(strict=False)  # JSON has no tuples

    text: str | list[Any]
    id: str | int | None = None
    prompt: str | None = None
    system: str = ""
    formatting: list[tuple[int, int, str]] = []


@dataclass(frozen=True)
class Submission:
    record: Record
    sha256: str | None  # of the text or the file as submitted; None for what cannot be signed

    @property
    def file(self) -> tuple[object, ...]:
        """What it shares with the other texts of its file, or of its record in a file of many."""
        record = self.record
        return self.sha256, record.digests, record.source, record.line, repr(record.id)


@dataclass(frozen=True)
class Job:
    options: Options
    submissions: Generator[Submission]  # an upload's files are parsed only as these are taken
    is_single: bool = False
    is_upload: bool = False

    @property
    def reading(self) -> dict[str, Any]:
        """The options that choose which of a file's words are read."""
        return self.options.model_dump(include={"text_field", "id_field", "encoding"})


def parse_job(body: bytes, content_type: str, abandoned: threading.Event) -> Job:
    is_upload = content_type.startswith("multipart/")
    try:
        if is_upload:
            return _upload(body, content_type, abandoned)
        return _job_of(Query.model_validate(_json_in(body)))
    except ValidationError as error:
        raise DipmarkError(first_problem(error)) from None


def parse_plain_job(body: bytes) -> Job:
    try:
        return _job_of(Query.model_validate(PlainQuery.model_validate(_json_in(body)).model_dump()))
    except ValidationError as error:
        raise DipmarkError(first_problem(error)) from None


def _with_options(submissions: Iterable[Submission], options: Options) -> Generator[Submission]:
    exclusion = Exclusion(options.exclude) if options.exclude else None
    for submission in submissions:
        submission.record.given(options.prompt, exclusion)
        yield submission


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_input=False)[0]
    return ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])


def _json_in(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise DipmarkError(f"the body is not valid JSON: {error}") from None


def _job_of(query: Query) -> Job:
    if query.texts is not None:
        _check_count(len(query.texts))
        batch = [_submission(item, f"texts[{place}]", query) for place, item in enumerate(query.texts)]
        return Job(query, _with_options(batch, query))
    single = query.token_ids if query.text is None else query.text
    if len(single or ()) > MAX_LENGTH:
        raise HTTPException(413, TOO_LONG)
    return Job(query, _with_options([_submission(single, "text", query)], query), is_single=True)


def _submission(item: Any, source: str, options: Options) -> Submission:
    try:
        if isinstance(item, dict) and item.keys() == {"pool"} and isinstance(item["pool"], list):
            return Submission(Record(source, Pool([_document(member)[0] for member in item["pool"]])), None)
        document, item_id = _document(item)
    except ValidationError as error:
        return Submission(Record(source, DipmarkError(first_problem(error))), None)
    # A client's formatting can put any words into a reading, so a signature would vouch for too much.
    if not options.sign or document.formatting:
        return Submission(Record(source, document, id=item_id), None)
    content = document.content
    submitted = content if isinstance(content, str) else json.dumps(content, separators=(",", ":"))
    return Submission(Record(source, document, id=item_id), digest_of_text(submitted))


def _document(given: Any) -> tuple[Document, Any]:
    if not isinstance(given, dict):
        return Document(given), None
    item = _Item.model_validate(given)
    prompt = Prompt(item.prompt, item.system) if item.prompt else None
    return Document(item.text, prompt, item.formatting), item.id


def _upload(body: bytes, content_type: str, abandoned: threading.Event) -> Job:
    fields, files = _parse_form(body, content_type)
    if not files:
        raise DipmarkError("the form has no file")
    form = Form.model_validate(fields)
    reading = ReadingOptions(names=FieldNames(form.text_field, form.id_field), encoding=form.encoding)
    submissions = _limited(_submissions_in(files, reading, abandoned))
    return Job(form, _with_options(submissions, form), is_upload=True)


def _limited(submissions: Iterable[Submission]) -> Iterator[Submission]:
    length = 0
    for count, submission in enumerate(submissions, 1):
        _check_count(count)
        length += 0 if isinstance(submission.record.text, DipmarkError) else len(submission.record.text)
        if length > MAX_BODY_BYTES:
            raise HTTPException(413, f"the files hold more than the limit of {MAX_BODY_BYTES:,} characters")
        yield submission


def _submissions_in(
    files: list[tuple[str, bytes]], reading: ReadingOptions, abandoned: threading.Event
) -> Iterator[Submission]:
    """This process never looks inside a file."""
    for name, data in files:
        digest = hashlib.sha256(data).hexdigest()
        yield from (
            Submission(record, digest) for record in sandbox.read_upload(reading, data, name, abandoned)
        )


def _parse_form(body: bytes, content_type: str) -> tuple[dict[str, Any], list[tuple[str, bytes]]]:
    """In memory. Starlette's own parser would put a file of over 1 MiB on the disk."""
    fields: dict[str, Any] = {"keys": []}
    files: list[tuple[str, bytes]] = []

    def add_field(field: Any) -> None:
        name, value = field.field_name.decode(), (field.value or b"").decode()
        fields[name] = [*fields["keys"], value] if name == "keys" else value

    def add_file(file: Any) -> None:
        assert isinstance(file.file_object, BytesIO)
        files.append(((file.file_name or b"file").decode(errors="replace"), file.file_object.getvalue()))

    boundary = parse_options_header(content_type)[1].get(b"boundary")
    ended = []
    try:
        settings = {"MAX_MEMORY_FILE_SIZE": 2 * MAX_BODY_BYTES}
        parser = FormParser(
            "multipart/form-data", add_field, add_file, lambda: ended.append(True), boundary, config=settings
        )
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise DipmarkError(f"the body is not a valid multipart form: {error}") from None
    if not ended:
        raise DipmarkError("the multipart form is cut short")
    return fields, files


def _check_count(texts: int) -> None:
    if texts > MAX_TEXTS:
        raise HTTPException(413, f"the batch has more than the limit of {MAX_TEXTS:,} texts")
