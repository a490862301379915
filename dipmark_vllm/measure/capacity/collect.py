"""Asking a server for marked replies, and observing each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.loading import ModelChoice
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig
from dipmark_vllm.measure.capacity.observation import Observation, Observer, step_entropy, visible_span
from dipmark_vllm.measure.capacity.prompts import Prompt
from dipmark_vllm.measure.capacity.run import Cell, Run
from dipmark_vllm.measure.client import Client, served_key_ids, toggle
from dipmark_vllm.models.remote import RemoteModel
from dipmark_vllm.reading.replies import visible_text
from dipmark_vllm.scheme import Sampling

TOP_LOGPROBS = 20  # vLLM's default --max-logprobs


@dataclass(frozen=True)
class Plan:
    prompts: Sequence[Prompt]
    temperatures: Sequence[float]
    top_p: float = 1.0
    top_k: int = 0
    max_tokens: int = 512
    samples: int = 1
    concurrency: int = 16

    @property
    def requests(self) -> list[tuple[float, int]]:
        """Each request's temperature, and the number of its prompt."""
        return list(product(dict.fromkeys(self.temperatures), range(len(self.prompts)))) * self.samples


def measure(
    client: Client,
    config: KeyConfig,
    plan: Plan,
    helper: ModelChoice = None,
    advance: Callable[[], None] = lambda: None,
) -> Run:
    """A request that fails is left out and counted, and the others go on."""
    detector = Detector.from_config(config, model=False)
    model, status = client.model, client.status()
    if status and (problem := status.key_problem(config)):
        raise DipmarkError(problem)
    key_ids = served_key_ids(config, status)
    helped = _with_model(client, config, helper)
    observers = [Observer(detector, key, helped) for key in detector.keys if key.id in key_ids]
    fields = toggle(True, status.policy if status else "default-off") | {
        "max_tokens": plan.max_tokens,
        "logprobs": True,
        "top_logprobs": TOP_LOGPROBS,
        "return_token_ids": True,
    }
    # A prompt that is listed twice is still one prompt to resample.
    identity = {prompt: number for number, prompt in enumerate(plan.prompts)}

    def ask(request: tuple[float, int]) -> Observation | str:
        prompt, sampling = plan.prompts[request[1]], Sampling(request[0], top_k=plan.top_k, top_p=plan.top_p)
        try:
            choice = client.chat(prompt.text, **asdict(sampling), **fields)
            return _observe(choice, identity[prompt], sampling, observers)
        except DipmarkError as error:
            return str(error)
        finally:
            advance()

    cells, left_out = defaultdict(list), Counter[str]()
    pool = ThreadPoolExecutor(plan.concurrency)
    try:
        for (temperature, number), result in zip(plan.requests, pool.map(ask, plan.requests), strict=True):
            if isinstance(result, str):
                left_out[result] += 1
            else:
                cells[plan.prompts[number].group, temperature].append(result)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if not cells:
        raise DipmarkError(f"No reply could be measured. {left_out.most_common(1)[0][0]}")
    if not status and not any(reply.detected for replies in cells.values() for reply in replies):
        raise DipmarkError(
            f"No reply was detected, and {client.url} has no /v1/watermark to confirm that it marks with "
            "this key config. Start it with `dipmark serve`."
        )
    return Run(
        model=model,
        scheme=observers[0].key.watermark.scheme,
        threshold=config.threshold,
        top_p=plan.top_p,
        top_k=plan.top_k,
        max_tokens=plan.max_tokens,
        detector_model=next(key.model.name for key in helped.keys if key.model) if helped else None,
        left_out=left_out,
        cells=[Cell(group=group, temperature=t, replies=cells[group, t]) for group, t in sorted(cells)],
    )


def _with_model(client: Client, config: KeyConfig, helper: ModelChoice) -> Detector | None:
    """Unless a model is named, here or by a key, the server's own is at hand."""
    if helper is False:
        return None
    if helper is None and not any(key.detector_model for key in config.keys.values()):
        try:
            return Detector.from_config(config, model=RemoteModel(client.url, client.model))
        except DipmarkError as error:
            raise DipmarkError(
                f"The server cannot be the detector's model; pass --no-model. {error}"
            ) from None
    return Detector.from_config(config, model=helper)


def _observe(
    choice: dict[str, Any], prompt: int, sampling: Sampling, observers: list[Observer]
) -> Observation | str:
    """The observation, or else why there is none."""
    text, ids = visible_text(choice), choice.get("token_ids")
    steps = (choice.get("logprobs") or {}).get("content")
    if not text.strip():
        return "The reply had no visible answer. If reasoning used up its tokens, raise --max-tokens."
    if not ids or not steps or len(ids) != len(steps):
        return "The server did not return token ids and logprobs, as vLLM does."
    for observer in observers:  # a config has one active key a tokenizer
        if span := visible_span(observer.key.tokenizer, ids, text):
            tops = ([entry["logprob"] for entry in step["top_logprobs"]] for step in steps[span])
            return observer.observe(
                prompt, text, ids[span], sum(step_entropy(t, sampling) for t in tops if t)
            )
    return "The reply's token ids do not spell its text under the key's tokenizer."
