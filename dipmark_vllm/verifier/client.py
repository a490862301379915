"""A verifier, used as a `Detector` would be, by someone who does not hold the secret."""

import json
import os
from collections.abc import Iterable, Iterator
from ipaddress import ip_address

import httpx
from pydantic import TypeAdapter

from dipmark_vllm.detect.batch import Text, batched
from dipmark_vllm.detect.result import Detail, Detection
from dipmark_vllm.errors import DipmarkError

API_KEY_VARIABLE = "DIPMARK_API_KEY"  # a flag would show in the process list
DETECT_PATH = "/v1/watermark/detect"


def api_key() -> str | None:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise DipmarkError(f"{API_KEY_VARIABLE} holds a character that an HTTP header cannot carry.")
    return key or None


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


class RemoteDetector:
    def __init__(self, url: str) -> None:
        self._url = url.strip().rstrip("/").removesuffix(DETECT_PATH).removesuffix("/v1") + DETECT_PATH
        self._url = self._url if "://" in self._url else f"http://{self._url}"
        self._result = TypeAdapter(Detection)

    def detect_many(
        self, texts: Iterable[Text | DipmarkError], detail: Detail | None = None
    ) -> Iterator[Detection]:
        headers = {"Content-Type": "application/json"}
        if key := api_key():
            headers["Authorization"] = f"Bearer {key}"
        with httpx.Client(headers=headers, timeout=httpx.Timeout(600, connect=10)) as http:
            for group in batched(texts):
                results = iter(
                    self._ask(http, [text for text in group if not isinstance(text, DipmarkError)], detail)
                )
                for text in group:
                    yield Detection.failure(text) if isinstance(text, DipmarkError) else next(results)

    def _ask(self, http: httpx.Client, texts: list[Text], detail: Detail | None) -> list[Detection]:
        body = json.dumps({"texts": texts, "detail": detail}, ensure_ascii=False).encode(
            errors="surrogatepass"
        )
        try:
            response = http.post(self._url, content=body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise DipmarkError(f"Cannot reach the verifier at {self._url}: {error}") from None
        if response.status_code == 413:  # the fault of one text, which must not take the others with it
            if len(texts) <= 1:
                return [Detection.failure("the text is larger than the verifier accepts") for _ in texts]
            half = len(texts) // 2
            return self._ask(http, texts[:half], detail) + self._ask(http, texts[half:], detail)
        if not response.is_success:
            hint = f" Set {API_KEY_VARIABLE}." * (response.status_code == 401)
            raise DipmarkError(f"{self._url} answered {response.status_code}: {response.text[:300]!r}.{hint}")
        try:
            return [
                Detection.failure(fields["error"])
                if "error" in fields
                else self._result.validate_python(fields)
                for fields, _ in zip(response.json()["results"], texts, strict=True)
            ]
        except (ValueError, KeyError, TypeError):
            raise DipmarkError(f"{self._url} did not answer as a verifier does.") from None
