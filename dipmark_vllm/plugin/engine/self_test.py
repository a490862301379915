"""Start-up's proof that this vLLM, on this device, serves the tokens that `scheme/` says it should."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample.logits_processor import LogitsProcRequestState

from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.plugin.deciding.decision import Decision, Outcome, stamp
from dipmark_vllm.plugin.engine.drafts import key_drafts
from dipmark_vllm.plugin.vllm_internals.rig import SamplerRig, plain_sampler
from dipmark_vllm.scheme import History, Request, Sampling

if TYPE_CHECKING:
    from dipmark_vllm.plugin.processor import DipmarkProcessor
    from dipmark_vllm.plugin.vllm_internals.drafting import Speculator

_MARKED = 8
_SAMPLING = Sampling(temperature=0.5, top_k=30)  # applied twice, or after us, it would draw other tokens
_PADDED_VOCAB = 64  # vLLM's logits can be a slice of rows padded to a multiple of this


class SelfTest:
    """A few marked requests and a greedy one, run by a twin of `processor`.

    They go through vLLM's sampler, or through the `fast_path` that wraps it.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        processor: "DipmarkProcessor",
        fast_path: Callable[[Any, "DipmarkProcessor"], Any] | None = None,
    ) -> None:
        self._speculation = vllm_config.speculative_config
        self._device, vocab_size = processor.states.device, processor.states.vocab_size
        key_id, key = next(iter(processor.marking.keys.first_config.keys.items()))
        self._watermark = key.watermark
        rng = np.random.default_rng(0)
        # [requests, 2, vocab]: for the next token, and for the one after it.
        self._logits = rng.normal(0, 2, (_MARKED + 1, 2, vocab_size)).astype(np.float32)
        self._replies = rng.integers(0, vocab_size, (_MARKED + 1, key.window)).tolist()

        params = [SamplingParams(seed=seed, **asdict(_SAMPLING)) for seed in range(_MARKED)]
        for each in params:
            stamp(each, Decision(Outcome.MARKED, "policy", key_id, key.draw_fingerprint))
        params.append(SamplingParams(temperature=0))
        stamp(params[-1], Decision(Outcome.UNMARKABLE, "greedy"))

        def make_sampler(states: LogitsProcRequestState, **arguments: Any) -> Any:
            self._twin = type(processor)(vllm_config, states, processor.marking)
            sampler = plain_sampler(self._twin, **arguments)
            return sampler if fast_path is None else fast_path(sampler, self._twin)

        with _driving("sampler"):
            self._rig = SamplerRig(vllm_config, params, self._replies, vocab_size, self._device, make_sampler)

    def check_serving(self) -> None:
        firsts = [self._expected(request) for request in range(_MARKED + 1)]
        with _driving("sampler"):
            drawn = self._rig.next_tokens(self._on_device(self._logits[:, 0])).tolist()
        _require_same("sampler", drawn, firsts)
        if self._speculation is not None:
            self._check_verification(firsts)

    def check_drafting(self, speculator: "Speculator") -> None:
        """A drafter that has the target's logits must draft the token that will be served."""
        steps = self._speculation.num_speculative_tokens
        step = min(1, steps - 1)
        earlier_drafts = torch.full((_MARKED + 1, steps), 7, device=self._device)
        with _driving("drafter"):
            twin = speculator.without_model(earlier_drafts)
            key_drafts(twin, self._twin)
            drafts = twin.draft_greedily(self._on_device(self._logits[:, step]), self._rig.layout.slots, step)
        expected = [self._expected(request, [7] * step) for request in range(_MARKED + 1)]
        _require_same("drafter", drafts.tolist(), expected)

    def _check_verification(self, firsts: list[int]) -> None:
        """Every second draft is right, and earns its request another token."""
        drafts, expected = [], []
        for request, first in enumerate(firsts):
            is_right = request % 2 == 0
            drafts.append(first if is_right else abs(first - 1))
            expected.append([first, self._expected(request, [first])] if is_right else [first])
        with _driving("verification of drafts"):
            served = self._rig.verified_tokens(self._on_device(self._logits).flatten(0, 1), drafts)
        _require_same("verification of drafts", served, expected)

    def _expected(self, request: int, drafts: Sequence[int] = ()) -> int:
        logits, reply = self._logits[request, len(drafts)], self._replies[request]
        if request == _MARKED:
            return int(logits.argmax())
        history = History(self._watermark.window)
        history.extend(reply)
        reference = Request(self._watermark, _SAMPLING, request, prompt_length=1)
        return reference.next_token(logits, len(reply) + len(drafts), history.texture_key(drafts))

    def _on_device(self, logits: np.ndarray) -> torch.Tensor:
        return torch.tensor(logits, device=self._device)


@contextmanager
def _driving(part: str) -> Iterator[None]:
    try:
        yield
    except DipmarkError:
        raise
    except Exception as error:
        raise DipmarkError(f"DiPmark's self-test could not drive this vLLM's {part}: {error!r}.") from error


def _require_same(part: str, actual: Sequence[object], expected: Sequence[object]) -> None:
    # Float32 can round one marked draw across a boundary; a real fault changes most of them.
    wrong = sum(got != wanted for got, wanted in zip(actual, expected, strict=True))
    is_greedy_one_wrong = actual[-1] != expected[-1]
    if wrong > 1 or is_greedy_one_wrong:
        raise DipmarkError(
            f"DiPmark's self-test failed: this vLLM's {part} gave other tokens than it should."
        )


def warm_up(processor: "DipmarkProcessor", dtypes: set[torch.dtype]) -> None:
    """Compile every variant that a step can need. No slot is marked yet, so nothing is drawn."""
    vocab, device = processor.states.vocab_size, processor.states.device
    wide = torch.zeros(1, dtype=torch.int64, device=device)
    narrow = torch.zeros(1, dtype=torch.int32, device=device)
    for dtype in {torch.float32, *dtypes}:
        for stride in {vocab, vocab + -vocab % _PADDED_VOCAB}:
            logits = torch.zeros(1, stride, dtype=dtype, device=device)[:, :vocab]
            processor.drawer.draw(logits, wide, wide, narrow, narrow)
