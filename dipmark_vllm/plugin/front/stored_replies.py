"""vLLM's store of responses, with a separate shelf for each tenant.

A client can choose a response's id, so checking an owner would not do: ids must not be shared at all.
"""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any

from dipmark_vllm.plugin.front.calls import current_call


class TenantStore(MutableMapping[str, Any]):
    """It shows the current call only what its own tenant has stored."""

    def __init__(self) -> None:
        self._by_tenant: dict[str | None, dict[str, Any]] = defaultdict(dict)

    def __getitem__(self, response_id: str) -> Any:
        return self._own()[response_id]

    def __setitem__(self, response_id: str, value: Any) -> None:
        self._own()[response_id] = value

    def __delitem__(self, response_id: str) -> None:
        del self._own()[response_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._own())

    def __len__(self) -> int:
        return len(self._own())

    def _own(self) -> dict[str, Any]:
        call = current_call.get()  # a background task inherits it from the request that began it
        return self._by_tenant[None if call is None else call.tenant]
