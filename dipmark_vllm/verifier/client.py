"""A verifier, used as a `Detector` would be, by someone who does not hold the secret."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dipmark_vllm.connection import VERIFIER_KEY_VARIABLE, Connection, ServerError
from dipmark_vllm.detect.exclusion import Exclusion
from dipmark_vllm.detect.result import Detail, Detection
from dipmark_vllm.detect.texts import Document, Pool, batched
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.facts import KeyList
from dipmark_vllm.models import Prompt
from dipmark_vllm.verifier import paths

_BATCH_LENGTH = 1 << 17  # a verifier with a model must answer a batch within the timeout
_PATIENCE_SECONDS = 120  # in all, for a verifier that says to try again


class RemoteDetector:
    def __init__(self, url: str, key_ids: Sequence[str] = (), exclusion: Exclusion | None = None) -> None:
        self._server = Connection(url, VERIFIER_KEY_VARIABLE)
        self._key_ids = list(key_ids)
        self._exclusion = exclusion
        self._result = TypeAdapter(Detection)

    def key_ids(self) -> list[str]:
        return self._key_ids or self._server.request(paths.KEYS).get("keys", [])

    def key_list(self) -> KeyList:
        try:
            return KeyList.model_validate({"keys": self._server.request(paths.KEYS).get("details")})
        except ValidationError:
            raise DipmarkError(f"{self._server.url} is not a verifier of release 0.3.0 or later.") from None

    def detect_many(
        self, texts: Iterable[Document | Pool | DipmarkError], detail: Detail | None = None
    ) -> Iterator[Detection]:
        """If the verifier fails before any answer, that raises. Later, it is the error of each text left."""
        has_answered = False
        refusal = None
        for group in batched(texts, limit=_BATCH_LENGTH):
            results = self._ask([text for text in group if not isinstance(text, DipmarkError)], detail)
            for text in group:
                if isinstance(text, DipmarkError):
                    yield Detection.failure(text)
                    continue
                try:
                    result = refusal or _warned(next(results), text)
                except DipmarkError as error:
                    if not has_answered:
                        raise
                    result = refusal = Detection.failure(f"it was not checked, because {error}")
                has_answered = True
                yield result

    def _ask(self, texts: list[Document | Pool], detail: Detail | None) -> Iterator[Detection]:
        """Each answer is given before more is asked, so that no later failure can lose it."""
        query: dict[str, Any] = {"texts": list(map(_item, texts)), "detail": detail}
        if self._key_ids:
            query["keys"] = self._key_ids
        if self._exclusion:
            query["exclude"] = self._exclusion.text
        try:
            answer = self._post(json.dumps(query, ensure_ascii=False).encode(errors="surrogatepass"))
        except ServerError as error:
            if error.status != 413:
                raise
            # It may be the fault of one text, which must not take the others with it.
            if len(texts) == 1:
                yield Detection.failure("the text is larger than the verifier accepts")
                return
            half = len(texts) // 2
            yield from self._ask(texts[:half], detail)
            yield from self._ask(texts[half:], detail)
            return
        try:
            results = [self._parsed(fields) for fields, _ in zip(answer["results"], texts, strict=True)]
        except (ValueError, KeyError, TypeError):
            raise DipmarkError(f"{self._server.url} did not answer as a verifier does.") from None
        yield from results

    def _post(self, body: bytes) -> dict[str, Any]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                return self._server.request(
                    paths.DETECT, content=body, headers={"Content-Type": "application/json"}
                )
            except ServerError as error:
                if error.retry_after is None or time.monotonic() + error.retry_after > deadline:
                    raise
                time.sleep(max(error.retry_after, 1))

    def _parsed(self, fields: dict[str, Any]) -> Detection:
        return (
            Detection.failure(fields["error"]) if "error" in fields else self._result.validate_python(fields)
        )


def _item(text: Any) -> Any:
    if isinstance(text, Pool):
        return {"pool": list(map(_item, text.members))}
    if not text.prompt and not text.formatting:
        return text.content
    prompt = text.prompt if isinstance(text.prompt, Prompt) else Prompt(text.prompt or "")
    return {
        "text": text.content,
        "prompt": prompt.user,
        "system": prompt.system,
        "formatting": text.formatting,
    }


def _warned(result: Detection, text: Document | Pool) -> Detection:
    """The files were read here, so the verifier does not know what of them was left out."""
    members = text.members if isinstance(text, Pool) else [text]
    own = [warning for member in members if isinstance(member, Document) for warning in member.warnings]
    result.warnings = list(dict.fromkeys(own + result.warnings))
    return result
