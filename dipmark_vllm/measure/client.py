"""A running server, as the load test, the canary and the capacity estimate see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dipmark_vllm.connection import VLLM_KEY_VARIABLE, Connection, ServerError
from dipmark_vllm.keys.config import KeyConfig, Policy
from dipmark_vllm.keys.facts import KeyList
from dipmark_vllm.measure.probes import Probe


@dataclass(frozen=True)
class Status:
    """What `GET /v1/watermark` says."""

    policy: Policy
    key_id: str
    scheme: str
    key_fingerprint: str
    tenant: str | None = None  # whose API key was given

    def keys_in(self, config: KeyConfig | KeyList) -> list[str]:
        """The ids under which `config` holds the server's key. The server's own id for it settles a tie."""
        same = [key_id for key_id, key in config.keys.items() if key.fingerprint == self.key_fingerprint]
        return [self.key_id] if self.key_id in same else same

    def key_problem(self, config: KeyConfig | KeyList) -> str | None:
        """Why a detector that holds `config` would miss this server's mark, if it would."""
        if self.keys_in(config):
            return None
        return (
            f"The server marks with key {self.key_id!r} (fingerprint {self.key_fingerprint!r}), "
            "and no key in this config has that fingerprint."
        )


def served_key_ids(config: KeyConfig, status: Status | None) -> Sequence[str]:
    """The keys that a server may be marking with: any active one, unless it says which."""
    return status.keys_in(config) if status else config.active


class Client(Connection):
    """An OpenAI-compatible server, and the model that is asked for there."""

    def __init__(
        self, url: str, model: str | None = None, timeout: float = 600, probe: Probe | None = None
    ) -> None:
        source, api_key = (probe.source, probe.api_key) if probe else (VLLM_KEY_VARIABLE, None)
        super().__init__(url, source, timeout, api_key)
        self._named_model = model

    @cached_property
    def card(self) -> dict[str, Any]:
        return self.model_card(self._named_model)

    @property
    def model(self) -> str:
        return self.card["id"]

    def status(self) -> Status | None:
        """None where the route is absent, as behind a gateway, or without VLLM_PLUGINS=dipmark."""
        try:
            fields = self.request("/v1/watermark")
            key = fields["key_id"], fields["scheme"], fields["key_fingerprint"]
            return Status(fields["policy"], *key, fields.get("tenant"))
        except KeyError as error:
            raise ServerError(f"{self.url}/v1/watermark gave no {error}.") from None
        except ServerError as error:
            if error.status == 404:
                return None
            raise

    def chat(self, prompt: str, **fields: Any) -> dict[str, Any]:
        """The first choice of a chat completion."""
        return self.converse(messages=[{"role": "user", "content": prompt}], **fields)

    def converse(self, **request: Any) -> dict[str, Any]:
        """The same, for a request that has its own messages."""
        return self._choice("/v1/chat/completions", **request)

    def complete(self, prompt: str | list[int], **fields: Any) -> dict[str, Any]:
        """The first choice of a plain completion."""
        return self._choice("/v1/completions", prompt=prompt, **fields)

    def _choice(self, path: str, **body: Any) -> dict[str, Any]:
        choices = self.request(path, json={"model": self.model, **body}).get("choices")
        if not choices:
            raise ServerError(f"{self.url}{path} answered without a reply.")
        return choices[0]


def toggle(marked: bool, policy: Policy) -> dict[str, bool]:
    """The request fields that ask for a marked or an unmarked reply: none, where that is the default."""
    return {} if marked == (policy != "default-off") else {"watermarking": marked}
