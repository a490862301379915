"""The canary: does a server's visible text carry the mark, and does it follow its policy?"""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Literal

from dipmark_vllm.connection import ServerError
from dipmark_vllm.detect import Detector
from dipmark_vllm.keys.config import KeyConfig, Policy
from dipmark_vllm.measure.client import Client, Status
from dipmark_vllm.reading.replies import has_reasoning, visible_text

Outcome = Literal["marked", "unmarked", "refused"]

# What a request's `watermarking` field should lead to. None leaves the field out.
EXPECTED: dict[Policy, dict[bool | None, Outcome]] = {
    "default-on": {None: "marked", False: "unmarked"},
    "default-off": {True: "marked", None: "unmarked", False: "unmarked"},
    "always": {None: "marked", False: "marked"},
    "required": {None: "marked", False: "refused"},
}
REASONING_TOKENS = 4096
# Every reply must lean this far, or one broken replica could hide behind the others' replies.
LEAST_TRACE = 0.01

_REQUESTS = {None: "plain request", True: "opt-in", False: "opt-out"}
_SUBJECTS = ("a lighthouse keeper", "a night porter", "a retired astronomer", "a ferry pilot", "a beekeeper")
_ROLLOUT_HINT = "; if a new key is on its way, pass --rollout"
_PROMPT_TOKENS = 128  # ample, with any chat template


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Canary:
    client: Client
    config: KeyConfig
    detector: Detector
    replies: int = 3
    max_tokens: int | None = None
    temperature: float | None = None  # None takes the server's, as most clients do
    seed: int | None = None
    chat: bool = True
    rollout: bool = False

    def findings(self) -> Iterator[Finding]:
        _ = self.client.model  # a wrong URL, model or API key is bad input, not a finding
        status = self.client.status()
        tenant = self.config.tenants.get(status.tenant or "") if status else None
        policy = (tenant.policy if tenant else None) or self.config.policy
        if status:
            yield self._key_finding(status)
            differs = "" if status.policy == policy else f", but the config says {policy}"
            yield Finding("policy", not differs, f"{status.policy!r}{differs}")
        for asked, expected in EXPECTED[policy].items():
            yield Finding(_REQUESTS[asked], *self._judge(asked, expected))

    def _key_finding(self, status: Status) -> Finding:
        if problem := status.key_problem(self.config):
            return Finding("key", False, problem)
        key_id = status.keys_in(self.config)[0]
        state = self.config.state_of(key_id)
        passed = state == "active" or (state == "standby" and self.rollout)
        detail = f"{key_id}, fingerprint {status.key_fingerprint}, {state} in the config"
        return Finding("key", passed, detail if passed or state == "retired" else f"{detail}{_ROLLOUT_HINT}")

    def _standby(self) -> list[str]:
        return [key_id for key_id in self.config.keys if self.config.state_of(key_id) == "standby"]

    def _judge(self, asked: bool | None, expected: Outcome) -> tuple[bool, str]:
        try:
            with ThreadPoolExecutor(self.replies) as pool:
                texts = list(pool.map(lambda number: self._reply(number, asked), range(self.replies)))
        except ServerError as error:
            if error.status is None:  # it is down or swamped, and more requests would not help
                raise
            if expected == "refused" and error.status == 400:
                return True, "refused"
            return False, str(error)
        if expected == "refused":
            return False, "served, but the policy says to refuse it"
        return judge_texts(self.detector, texts, expected, () if self.rollout else self._standby())

    def _reply(self, number: int, asked: bool | None) -> str:
        prompt = (
            f"Write a short story about {_SUBJECTS[number % len(_SUBJECTS)]} who finds something strange."
        )
        seed = None if self.seed is None else self.seed + number
        given = {"watermarking": asked, "temperature": self.temperature, "seed": seed}
        fields = {name: value for name, value in given.items() if value is not None}
        weak = any(self.config.keys[key_id].scheme == "paper" for key_id in self.config.active)
        length = self.max_tokens or (1024 if weak else 256)
        choice = self._ask(prompt, length, fields)
        if choice.get("finish_reason") == "length" and has_reasoning(choice):
            choice = self._ask(prompt, length + REASONING_TOKENS, fields)
        return visible_text(choice)

    def _ask(self, prompt: str, tokens: int, fields: dict[str, Any]) -> dict[str, Any]:
        if context := self.client.card.get("max_model_len"):
            tokens = min(tokens, max(context - _PROMPT_TOKENS, context // 2))
        if self.chat:
            return self.client.chat(prompt, max_tokens=tokens, **fields)
        return self.client.complete(f"{prompt}\n\nOne morning,", max_tokens=tokens, **fields)


def judge_texts(
    detector: Detector, texts: list[str], expected: Outcome, standby: Collection[str] = ()
) -> tuple[bool, str]:
    """Whether `texts` are all marked or all unmarked, as `expected`, and the evidence."""
    *alone, together = detector.detect_many([*texts, "\n\n".join(texts)])
    evidence = f"{together.scored_tokens} tokens, log10 p = {together.log10_p:.1f}"
    if together.verdict == "too_short":
        return False, f"too little visible text to judge ({evidence}); raise --max-tokens"
    found = [each for each in [together, *alone] if each.verdict == "watermarked"]
    if expected == "unmarked":
        # A canary runs all day, so a false alarm must be far rarer than the detector's own.
        if any(each.p_value <= detector.threshold / 100 for each in found):
            return False, f"marked, but the policy says unmarked ({evidence})"
        return True, f"unmarked ({evidence})"
    if together.verdict != "watermarked":
        return False, f"no mark found ({evidence}): it is off, or sampling is too near greedy to carry it"
    if blank := sum(each.verdict == "not_detected" and each.p_value > LEAST_TRACE for each in alone):
        return False, f"no mark found in {blank} of {len(alone)} replies: check each replica"
    if retired := [each.key_id for each in found if each.key_retired]:
        return False, f"marked with key {retired[0]}, which is retired ({evidence})"
    if stale := [each.key_id for each in found if each.key_id in standby]:
        return False, f"marked with key {stale[0]}, which is not active ({evidence}){_ROLLOUT_HINT}"
    return True, f"marked with key {together.key_id} ({evidence})"
