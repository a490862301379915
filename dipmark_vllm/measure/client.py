"""A running server, as the load test, the canary and the capacity estimate see it."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import httpx

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig, Policy

API_KEY_VARIABLE = "VLLM_API_KEY"  # the server's own name for it; a flag would show in the process list

# With no reasoning parser, reasoning stays in the content. The chat template may have opened the tag.
_REASONING = re.compile(r"\A.*(?:</think>|\[/THINK\])|(?:<think>|\[THINK\]).*", re.DOTALL)


class ServerError(DipmarkError):
    """The server cannot be reached, or answered with an error, whose HTTP `status` is then set."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Status:
    """What `GET /v1/watermark` says."""

    policy: Policy
    key_id: str
    scheme: str
    key_fingerprint: str

    def key_in(self, config: KeyConfig) -> str | None:
        """The id under which `config` holds the server's key."""
        same = (key_id for key_id, key in config.keys.items() if key.fingerprint == self.key_fingerprint)
        return min(same, key=lambda key_id: key_id != self.key_id, default=None)

    def key_problem(self, config: KeyConfig) -> str | None:
        """Why a detector that holds `config` would miss this server's mark, if it would."""
        if self.key_in(config):
            return None
        return (
            f"The server marks with key {self.key_id!r} (fingerprint {self.key_fingerprint!r}), "
            "and no key in this config has that fingerprint."
        )


class Client:
    """An OpenAI-compatible server at `url`, with or without its `/v1`. Threads may share it."""

    def __init__(self, url: str, model: str | None = None, timeout: float = 600) -> None:
        self.url = _root(url)
        self.api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not (self.api_key.isascii() and self.api_key.isprintable()):
            raise DipmarkError(f"{API_KEY_VARIABLE} holds a character that an HTTP header cannot carry.")
        self._named_model = model
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @cached_property
    def model_card(self) -> dict[str, Any]:
        """The named model's entry in `/v1/models`, or else the first."""
        cards = self.request("/v1/models").get("data") or []
        for card in cards:
            if self._named_model in (None, card["id"]):
                return card
        served = [card["id"] for card in cards]
        raise ServerError(f"{self.url} does not serve {self._named_model or 'a model'}. It lists {served}.")

    @property
    def model(self) -> str:
        return self.model_card["id"]

    def status(self) -> Status | None:
        """None where the route is absent, as under plain `vllm serve` without VLLM_PLUGINS=dipmark."""
        try:
            fields = self.request("/v1/watermark")
            return Status(fields["policy"], fields["key_id"], fields["scheme"], fields["key_fingerprint"])
        except KeyError as error:
            raise ServerError(f"{self.url}/v1/watermark gave no {error}.") from None
        except ServerError as error:
            if error.status == httpx.codes.NOT_FOUND:
                return None
            raise

    def chat(self, prompt: str, **fields: Any) -> dict[str, Any]:
        """The first choice of a chat completion."""
        return self._choice("/v1/chat/completions", messages=[{"role": "user", "content": prompt}], **fields)

    def complete(self, prompt: str | list[int], **fields: Any) -> dict[str, Any]:
        """The first choice of a plain completion."""
        return self._choice("/v1/completions", prompt=prompt, **fields)

    def request(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """POST `body`, or GET without one."""
        url = self.url + path
        try:
            response = self._http.request("GET" if body is None else "POST", url, json=body)
        except httpx.ReadTimeout:
            raise ServerError(f"{url} did not answer within {self._http.timeout.read:g} s.") from None
        except httpx.HTTPError as error:
            raise ServerError(f"Cannot reach {url}: {error}") from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise ServerError(f"{url} refused the API key. Set {API_KEY_VARIABLE} to the server's.", 401)
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.is_success and isinstance(answer, dict):
            return answer
        problem = answer.get("error") if isinstance(answer, dict) else None
        cause = problem.get("message") if isinstance(problem, dict) else response.text
        raise ServerError(
            f"{url} answered {response.status_code}: {str(cause)[:500]!r}", response.status_code
        )

    def _choice(self, path: str, **body: Any) -> dict[str, Any]:
        choices = self.request(path, {"model": self.model, **body}).get("choices")
        if not choices:
            raise ServerError(f"{self.url}{path} answered without a reply.")
        return choices[0]


def toggle(marked: bool, policy: Policy) -> dict[str, bool]:
    """The request fields that ask for a marked or an unmarked reply: none, where that is the default."""
    return {} if marked == (policy != "default-off") else {"watermarking": marked}


def visible_text(choice: dict[str, Any]) -> str:
    """What a reader is shown of a choice: its answer, without any reasoning."""
    content = choice["message"].get("content") if "message" in choice else choice.get("text")
    return _REASONING.sub("", content or "")


def _root(url: str) -> str:
    try:
        parsed = httpx.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.userinfo:
        raise DipmarkError(f"The URL holds a password. Leave it out, and set {API_KEY_VARIABLE}.")
    if (
        parsed.scheme not in ("http", "https")
        or not parsed.host
        or parsed.query
        or (parsed.port or 0) > 65535
    ):
        raise DipmarkError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
    return str(parsed.copy_with(fragment=None)).rstrip("/").removesuffix("/v1")
