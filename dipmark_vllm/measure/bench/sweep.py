"""Which requests the load test sends, and in what order."""

import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Literal

from dipmark_vllm.connection import ServerError
from dipmark_vllm.detect import Detector
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import KeyConfig, Policy
from dipmark_vllm.measure.bench.process import Reply, Send
from dipmark_vllm.measure.bench.results import ARMS, Arm, Report, Run, summarise
from dipmark_vllm.measure.client import Client, served_key_ids, toggle

WARM_UP_TOKENS = 8

# Open-ended, so that replies can carry a mark, and plain text, so that any model can go on from them.
_PROMPTS = [
    f"A short story.\n\nOn the morning {event}, the {person}"
    for event, person in product(
        ["of the great storm", "that the ferry stopped", "after the wedding", "that the letter came"],
        ["lighthouse keeper", "youngest baker", "retired astronomer", "night porter", "village doctor"],
    )
]


@dataclass(frozen=True)
class Plan:
    concurrency: list[int]
    output_tokens: int
    rounds: int
    waves: int  # requests that each stream sends in a run
    time_limit: float
    sampling: dict[str, Any] = field(default_factory=dict)
    arms: tuple[Arm, ...] = ARMS[1:]


@dataclass(frozen=True)
class Step:
    concurrency: int
    arm: Arm
    round: int | Literal["warm-up"]


def steps(plan: Plan, policy: Policy) -> Iterator[Step]:
    """The order reverses each round, so that a drift in speed cancels."""
    left_out = ("off", "mix") if policy in ("always", "required") else ()
    arms = [arm for arm in plan.arms if arm not in left_out]
    for concurrency in plan.concurrency:
        yield from (Step(concurrency, arm, "warm-up") for arm in arms)
        for number in range(1, plan.rounds + 1):
            yield from (Step(concurrency, arm, number) for arm in (arms if number % 2 else arms[::-1]))


def run_sweep(
    send: Send,
    client: Client,
    baseline: Client | None,
    config: KeyConfig,
    detector: Detector,
    plan: Plan,
    on_step: Callable[[Step, int, int], None],
) -> Report:
    """`baseline` serves the arm of that name.

    `on_step` hears of each step, how many came before it, and how many there are.
    """
    deadline = time.monotonic() + plan.time_limit
    if baseline:
        _check_baseline(baseline, client)
    status = client.status()
    policy = status.policy if status else config.policy
    report = Report(client.url, client.model, policy, vars(plan), baseline.url if baseline else None)
    if status and (problem := status.key_problem(config)):
        report.failures.append(problem)
        return report

    # Token ids also suit a server that runs without a tokenizer, but we must know which model it serves.
    served = [key for key in detector.keys if key.id in served_key_ids(config, status)]
    prompts = [served[0].tokenizer.encode(text).ids if len(served) == 1 else text for text in _PROMPTS]

    def body(number: int, tokens: int, mark: dict[str, bool]) -> dict[str, Any]:
        return {
            "prompt": prompts[number // 2 % len(prompts)],  # both halves of the mix get the same prompts
            "max_tokens": tokens,
            "return_token_ids": True,
            "cache_salt": uuid.uuid4().hex,  # no arm finds another's prompts in the prefix cache
            **plan.sampling,
            **mark,
        }

    schedule = list(steps(plan, policy))
    arms = {step.arm for step in schedule}
    fewest_requests = 2 if "mix" in arms else 1
    runs: list[Run] = []
    try:
        for done, step in enumerate(schedule):
            if time.monotonic() > deadline:
                raise TimeoutError
            on_step(step, done, len(schedule))
            warming = step.round == "warm-up"
            count = max(step.concurrency * (1 if warming else plan.waves), fewest_requests)
            marks = [step.arm == "on" or (step.arm == "mix" and n % 2 == 1) for n in range(count)]
            tokens = min(WARM_UP_TOKENS, plan.output_tokens) if warming else plan.output_tokens
            server = baseline if baseline and step.arm == "baseline" else client
            # The baseline does what it does by default, which may be vLLM's own watermark.
            toggles = [{} if server is baseline else toggle(marked, policy) for marked in marks]
            bodies = [body(number, tokens, mark) for number, mark in enumerate(toggles)]
            seconds, replies = send(server, bodies, step.concurrency)
            if all(reply.error for reply in replies):
                report.failures.append(f"Every request failed: {_cause(server, bodies[0], replies[0])}")
                break
            if step.round != "warm-up":
                runs.append(Run(step.concurrency, step.arm, step.round, seconds, marks, replies))
    except TimeoutError:
        report.notes.append(f"Stopped at the time limit of {plan.time_limit:g} s, before the sweep's end.")
    except KeyboardInterrupt:
        report.failures.append("Interrupted.")
    if len(arms) == 1:
        report.notes.append(f"Policy {policy} serves no unmarked request, so a ratio needs --baseline.")
    summarise(report, runs, len(arms), detector)
    return report


def _check_baseline(baseline: Client, client: Client) -> None:
    baseline.model_card(client.model)
    if baseline.status():
        raise DipmarkError(
            f"The baseline {baseline.url} runs DiPmark too. Start it with `vllm serve`, where dipmark-vllm "
            "is not installed."
        )


def _cause(client: Client, body: dict[str, Any], reply: Reply) -> str:
    """vLLM's client keeps only the status line of a refusal, so ask once more."""
    try:
        client.complete(**body)
    except ServerError as error:
        return str(error)
    return repr(reply.error)
