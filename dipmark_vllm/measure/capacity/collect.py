"""Asking a server for marked replies, and observing each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import product

from dipmark_vllm.detect import Detector
from dipmark_vllm.detect.loading import ModelChoice
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import Floor, KeyConfig
from dipmark_vllm.measure.capacity.alterations import altered
from dipmark_vllm.measure.capacity.answers import Answer, answer_in
from dipmark_vllm.measure.capacity.conditions import Conditions, MarkingKey, digest_of
from dipmark_vllm.measure.capacity.observation import Observation, Observer, step_entropy
from dipmark_vllm.measure.capacity.prompts import Prompt
from dipmark_vllm.measure.capacity.run import Cell, Run
from dipmark_vllm.measure.client import Client, served_key_ids, toggle
from dipmark_vllm.models.remote import RemoteModel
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
    human: Sequence[str] = ()  # paragraphs to mix replies into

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
    _refuse_raised_settings(plan, config.floor_of(status.tenant if status else None))
    if plan.human and detector.detect("\n\n".join(plan.human)).verdict == "watermarked":
        raise DipmarkError("The text in --human carries a watermark, so every mixture would be detected.")
    key_ids = served_key_ids(config, status)
    conditions = _conditions(client, config, plan, key_ids)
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

    def ask(request: tuple[float, int]) -> tuple[str, Observation] | str:
        """The reply's group and its observation, or else why there is none."""
        prompt, sampling = plan.prompts[request[1]], Sampling(request[0], top_k=plan.top_k, top_p=plan.top_p)
        try:
            answer = answer_in(client.converse(**prompt.request(), **asdict(sampling), **fields))
            group = f"{prompt.group}, tool calls" if answer.tool else prompt.group
            return group, _observe(answer, identity[prompt], sampling, observers, plan.human)
        except DipmarkError as error:
            return str(error)
        finally:
            advance()

    cells, left_out = defaultdict(list), Counter[str]()
    pool = ThreadPoolExecutor(plan.concurrency)
    try:
        for (temperature, _), result in zip(plan.requests, pool.map(ask, plan.requests), strict=True):
            if isinstance(result, str):
                left_out[result] += 1
            else:
                group, observation = result
                cells[group, temperature].append(observation)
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
        conditions=conditions,
        left_out=left_out,
        cells=[Cell(group=group, temperature=t, replies=cells[group, t]) for group, t in sorted(cells)],
    )


def _refuse_raised_settings(plan: Plan, floor: Floor) -> None:
    is_below = min(plan.temperatures) < floor.temperature or plan.top_p < floor.top_p or plan.top_k == 1
    if floor.raise_requests and is_below:
        raise DipmarkError(
            "The config raises requests to its floor, so these settings would not be the ones measured. "
            f"Give a --temperature of at least {floor.temperature:g}, a --top-p of at least {floor.top_p:g}, "
            "and no --top-k of 1."
        )


def _conditions(client: Client, config: KeyConfig, plan: Plan, key_ids: Sequence[str]) -> Conditions:
    weights = client.card.get("root")
    return Conditions(
        started_at=datetime.now(UTC).replace(microsecond=0),
        version=version("dipmark-vllm"),
        weights=None if weights == client.model else weights,
        keys=[MarkingKey.of(key_id, config.keys[key_id]) for key_id in key_ids],
        keys_tried=len(config.keys),
        prompts=len(plan.prompts),
        prompts_sha256=digest_of([[prompt.group, prompt.request()] for prompt in plan.prompts]),
        samples=plan.samples,
        unsent_fields=sorted({name for prompt in plan.prompts for name in prompt.unsent}),
        human_sha256=digest_of(plan.human) if plan.human else None,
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
    answer: Answer, prompt: int, sampling: Sampling, observers: list[Observer], human: Sequence[str]
) -> Observation:
    for observer in observers:  # a config has one active key a tokenizer
        tokenizer = observer.key.tokenizer
        if span := answer.span(tokenizer):
            entropy = sum(step_entropy(top, sampling) for top in answer.top_logprobs[span] if top)
            edited = altered(answer.text, human, tokenizer)
            return observer.observe(prompt, answer.text, answer.ids[span], entropy, edited)
    raise DipmarkError("The reply's token ids do not spell its text under the key's tokenizer.")
