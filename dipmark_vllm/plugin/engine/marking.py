"""What a worker marks with: the secrets that it holds, and what all ranks must agree on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig, config_path
from dipmark_vllm.keys.watch import ConfigWatch
from dipmark_vllm.plugin.deciding.decision import Decision
from dipmark_vllm.plugin.variables import is_configured
from dipmark_vllm.scheme import Watermark

if TYPE_CHECKING:
    from dipmark_vllm.draw.numpy_drawer import NumpyDrawer
    from dipmark_vllm.draw.triton_drawer import TritonDrawer


class HeldKeys:
    """Watermarks by `draw_fingerprint`.

    None is ever dropped, so a request ends under the key it began with.
    """

    def __init__(self, config: KeyConfig, watch: ConfigWatch | None = None) -> None:
        self.first_config = config
        self._watch = watch
        self._watermarks: dict[str | None, Watermark] = {}
        self._add(config)

    def refresh(self) -> list[str]:
        """Take up the keys that the config has gained. Returns the fingerprints of all that are held."""
        # The front end reports a broken config, or the keys that are lacking.
        if self._watch is not None and self._watch.refresh():
            self._add(self._watch.config)
        return list(filter(None, self._watermarks))

    def watermark_for(self, decision: Decision) -> Watermark:
        if decision.draw_fingerprint not in self._watermarks:
            self.refresh()
        if decision.draw_fingerprint not in self._watermarks:
            raise lacking_key(decision, "this engine's key config does not have it")
        return self._watermarks[decision.draw_fingerprint]

    def _add(self, config: KeyConfig) -> None:
        self._watermarks.update({key.draw_fingerprint: key.watermark for key in config.keys.values()})


def lacking_key(decision: Decision, cause: str) -> DipmarkError:
    """It stops the engine, which is better than serving unmarked text that is counted as marked."""
    return DipmarkError(
        f"DiPmark stops this engine: the front end marks with key {decision.key_id}, but {cause}. "
        "Give every node the same key config."
    )


@dataclass(frozen=True)
class Marking:
    keys: HeldKeys
    decide_unstamped: Callable[[SamplingParams], Decision]  # for requests that skipped validation
    entropy: tuple[int, ...] = (0,)  # seeds the requests that bring no seed
    rows_per_request: int = 1
    use_kernels: bool = False  # on a CPU too, in Triton's interpreter

    def new_drawer(self, states: LogitsProcRequestState) -> "NumpyDrawer | TritonDrawer":
        # Imported only now, because a vLLM without a key config must not depend on them.
        from dipmark_vllm.draw.numpy_drawer import NumpyDrawer
        from dipmark_vllm.draw.triton_drawer import TritonDrawer
        from dipmark_vllm.plugin.vllm_internals.worker import HostMemory

        token_ids = states.all_token_ids.gpu
        if states.device.type == "cpu" and not self.use_kernels:
            return NumpyDrawer(token_ids, states.vocab_size)
        return TritonDrawer(token_ids, states.vocab_size, self.rows_per_request, HostMemory(states.device))


def held_keys() -> HeldKeys:
    return _held_keys(config_path())


def prove_keys(_worker: Any) -> list[str]:
    """A worker's answer when the front end asks what it holds."""
    return held_keys().refresh() if is_configured() else []


@cache
def _held_keys(path: Path) -> HeldKeys:
    watch = ConfigWatch(path)
    return HeldKeys(watch.config, watch)
