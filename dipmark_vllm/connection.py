"""A connection to a server that the user named: its URL, its API key and its errors."""

import html
import logging
import os
import re
from functools import cache
from ipaddress import ip_address
from typing import Any, Self, TypeVar

import httpx
from pydantic import BaseModel, Field, ValidationError

from dipmark_vllm.errors import DipmarkError

# API keys come from the environment, because a flag would show in the process list.
VLLM_KEY_VARIABLE = "VLLM_API_KEY"
VERIFIER_KEY_VARIABLE = "DIPMARK_API_KEY"

_CONNECT_SECONDS = 10
_LONGEST_CAUSE = 500  # characters of a server's own words
_SHORTEST_CONTEXT = 16

_STAND_IN = "[API key]"
_UNMISTAKABLE_LENGTH = 16  # a shorter key, such as "test", may be a word of a reply or of a model's name
_COMPLAINT_FIELDS = ("error", "detail", "warnings")
_HTTP_LOGGERS = ("httpx", "httpcore.http11")  # they log a server's status line and its headers

Shape = TypeVar("Shape", bound=BaseModel)


class ServerError(DipmarkError):
    """The server cannot be reached, or it answered with an error, whose HTTP `status` is then set."""

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class AnswerError(ServerError):
    """The server answered, but not in the shape that was expected."""


class _Card(BaseModel, strict=True):
    id: str
    max_model_len: int | None = Field(None, ge=_SHORTEST_CONTEXT)


class _Cards(BaseModel):
    data: list[_Card] | None = None


class Connection:
    """A JSON API at `url`, which may end in `/v1`. Threads may share it.

    Nothing that it returns or raises repeats the API key.
    """

    def __init__(
        self,
        url: str,
        key_variable: str = VLLM_KEY_VARIABLE,
        timeout: float = 600,
        api_key: str | None = None,
    ) -> None:
        """With an `api_key`, `key_variable` only says where it came from."""
        self.url = _root(url, key_variable)
        self.api_key = api_key_in(key_variable) if api_key is None else api_key
        self._key_variable = key_variable
        self._redactor = redactor_of(self.api_key)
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
        except httpx.HTTPError as error:  # it quotes an answer that is not HTTP
            raise ServerError(f"Cannot reach {url}: {self._redactor.text(_why_not(error))}") from None
        except UnicodeEncodeError:
            raise ServerError(f"Cannot send {url} a text that holds half a character.") from None
        answer = self._json_of(response)
        if response.is_success and isinstance(answer, dict):
            return answer
        cause = self._redactor.text(str(_cause(answer) or response.text))
        if response.status_code == httpx.codes.UNAUTHORIZED:
            refused = f"{url} refused the API key: {cause[:_LONGEST_CAUSE]!r}."
            raise ServerError(f"{refused} Set {self._key_variable} to a valid one.", 401)
        wait = response.headers.get("Retry-After", "")
        raise ServerError(
            f"{url} answered {response.status_code}: {cause[:_LONGEST_CAUSE]!r}",
            response.status_code,
            float(wait) if wait.isdecimal() else None,
        )

    def request_as(self, shape: type[Shape], path: str, **content: Any) -> Shape:
        """As `request`, with the answer checked against `shape`."""
        return self._checked(shape, path, self.request(path, **content))

    def model_card(self, name: str | None = None) -> dict[str, Any]:
        """The named model's entry in `/v1/models`, or else the first."""
        answer = self.request("/v1/models")
        self._checked(_Cards, "/v1/models", answer)
        cards = answer.get("data") or []
        for card in cards:
            if name in (None, card["id"]):
                return card
        served = [card["id"] for card in cards]
        raise ServerError(f"{self.url} does not serve {name or 'a model'}. It lists {served}.")

    def _json_of(self, response: httpx.Response) -> Any:
        try:
            answer = response.json()
            repeats_key = response.is_success and self._redactor.finds_key(response.text)
            return self._redactor.answer(answer) if repeats_key else answer
        except (ValueError, RecursionError):
            return None

    def _checked(self, shape: type[Shape], path: str, answer: dict[str, Any]) -> Shape:
        try:
            return shape.model_validate(answer)
        except ValidationError as error:
            first = error.errors()[0]
        place = self._redactor.text(".".join(map(str, first["loc"])))[:_LONGEST_CAUSE]
        raise AnswerError(f"{self.url}{path} did not answer as vLLM does, at {place!r}: {first['msg']}.")


class Redactor(logging.Filter):
    """Keeps an API key out of all that a server says, as some repeat the key that they were sent."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self._pattern = re.compile("".join(map(_spellings, key)), re.IGNORECASE) if key else None
        self._is_unmistakable = len(key) >= _UNMISTAKABLE_LENGTH

    def finds_key(self, text: str) -> bool:
        return self._pattern is not None and self._pattern.search(text) is not None

    def text(self, text: str) -> str:
        return text if self._pattern is None else self._pattern.sub(_STAND_IN, text)

    def answer(self, value: Any, is_complaint: bool = False) -> Any:
        """A successful answer's JSON, which may still report an error inside."""
        if isinstance(value, list):
            return [self.answer(item, is_complaint) for item in value]
        if isinstance(value, dict):
            return {
                name: self.answer(item, is_complaint or name in _COMPLAINT_FIELDS)
                for name, item in value.items()
            }
        is_suspect = is_complaint or self._is_unmistakable
        return self.text(value) if is_suspect and isinstance(value, str) else value

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.text(record.getMessage()), ()
        return True


@cache
def redactor_of(key: str) -> Redactor:
    """From now on, the HTTP library's logs lack the key too."""
    redactor = Redactor(key)
    for name in _HTTP_LOGGERS:
        logging.getLogger(name).addFilter(redactor)
    return redactor


def _spellings(character: str) -> str:
    """A pattern for it as it is, and as JSON, Python, URLs and HTML escape it."""
    if character.isalnum():
        return character
    code = ord(character)
    escapes = (f"\\u{code:04x}", f"%{code:02x}", f"&#{code};", f"&#x{code:x};", html.escape(character))
    return rf"\\{{0,3}}(?:{'|'.join(map(re.escape, (*escapes, character)))})"


def api_key_in(variable: str) -> str:
    """It is empty where the variable is not set."""
    return checked_api_key(os.environ.get(variable, ""), variable)


def checked_api_key(text: str, source: str) -> str:
    key = text.strip()
    if not (key.isascii() and key.isprintable()):
        raise DipmarkError(f"{source} holds a character that an HTTP header cannot carry.")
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


def _why_not(error: httpx.HTTPError) -> str:
    """The system's words for a wrong name, a closed port or a lost network all have one remedy."""
    is_from_system = str(error).startswith(("[Errno", "[WinError"))
    if is_from_system or isinstance(error, httpx.ConnectTimeout):
        return "nothing answers there. Check the address, and that the server is running."
    return str(error)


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
