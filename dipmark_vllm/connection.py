"""A connection to a server that the user named: its URL, its API key and its errors."""

import os
from ipaddress import ip_address
from typing import Any, Self

import httpx

from dipmark_vllm.errors import DipmarkError

# API keys come from the environment, because a flag would show in the process list.
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
VERIFIER_KEY_VARIABLE = "DIPMARK_API_KEY"

_CONNECT_SECONDS = 10


class ServerError(DipmarkError):
    """The server cannot be reached, or it answered with an error, whose HTTP `status` is then set."""

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class Connection:
    """A JSON API at `url`, which may end in `/v1`. Threads may share it."""

    def __init__(self, url: str, key_variable: str = VLLM_KEY_VARIABLE, timeout: float = 600) -> None:
        self.url = _root(url, key_variable)
        self.api_key = api_key_in(key_variable)
        self._key_variable = key_variable
        self._timeout = timeout
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_SECONDS)),
            # What is meant for this machine must not leave it through a proxy.
            trust_env=not is_loopback(httpx.URL(self.url).host),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def request(self, path: str, **content: Any) -> dict[str, Any]:
        """POST `content`, which is httpx's `json=`, `content=` or `files=`, or GET without any."""
        url = self.url + path
        try:
            response = self._http.request("POST" if content else "GET", url, **content)
        except httpx.ReadTimeout:
            raise ServerError(f"{url} did not answer within {self._timeout:g} s.") from None
        except httpx.HTTPError as error:
            raise ServerError(f"Cannot reach {url}: {error}") from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            raise ServerError(f"{url} refused the API key. Set {self._key_variable} to a valid one.", 401)
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if response.is_success and isinstance(answer, dict):
            return answer
        cause = _cause(answer) or response.text
        wait = response.headers.get("Retry-After", "")
        raise ServerError(
            f"{url} answered {response.status_code}: {str(cause)[:500]!r}",
            response.status_code,
            float(wait) if wait.isdecimal() else None,
        )

    def model_card(self, name: str | None = None) -> dict[str, Any]:
        """The named model's entry in `/v1/models`, or else the first."""
        cards = self.request("/v1/models").get("data") or []
        for card in cards:
            if name in (None, card["id"]):
                return card
        served = [card["id"] for card in cards]
        raise ServerError(f"{self.url} does not serve {name or 'a model'}. It lists {served}.")


def api_key_in(variable: str) -> str:
    """It is empty where the variable is not set."""
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise DipmarkError(f"{variable} holds a character that an HTTP header cannot carry.")
    return key


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def local_url(host: str, port: int, scheme: str = "http") -> str:
    """Where this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return str(httpx.URL(scheme=scheme, host=host, port=port))


def _cause(answer: Any) -> Any:
    """The message in OpenAI's form of an error, or in FastAPI's."""
    if not isinstance(answer, dict):
        return None
    error = answer.get("error")
    return error.get("message") if isinstance(error, dict) else answer.get("detail")


def _root(url: str, key_variable: str) -> str:
    typed = url.strip()
    try:
        parsed = httpx.URL(typed if "://" in typed else f"http://{typed}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.userinfo:
        raise DipmarkError(f"The URL holds a password. Leave it out, and set {key_variable}.")
    has_address = parsed.scheme in ("http", "https") and bool(parsed.host) and (parsed.port or 0) <= 65535
    if not has_address or parsed.query:
        raise DipmarkError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
    whole = str(parsed.copy_with(fragment=None)).rstrip("/")
    return whole.removesuffix("/watermark/detect").removesuffix("/v1")
