"""The canary: does a server's visible text carry the mark, and does it follow its policy?"""

from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Literal

from dipmark_vllm.connection import ServerError
from dipmark_vllm.detect import Detector, Document
from dipmark_vllm.errors import DipmarkError
from dipmark_vllm.keys.config import Policy
from dipmark_vllm.measure.client import Client, Status
from dipmark_vllm.measure.reference import Reference
from dipmark_vllm.reading.replies import has_reasoning, visible_text
from dipmark_vllm.verifier.client import RemoteDetector

Outcome = Literal["marked", "unmarked", "refused"]

# What a request's `watermarking` field should lead to. None leaves the field out.
EXPECTED: dict[Policy, dict[bool | None, Outcome]] = {
    "default-on": {None: "marked", False: "unmarked"},
    "default-off": {True: "marked", None: "unmarked", False: "unmarked"},
    "always": {None: "marked", False: "marked"},
    "required": {None: "marked", False: "refused"},
}
UNDER_ANY_POLICY: dict[bool | None, Outcome] = {True: "marked"}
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
    seen: bool = True  # what could not be seen has not failed
    tenant: str | None = None


def unseen(check: str, detail: str) -> Finding:
    return Finding(check, True, detail, seen=False)


@dataclass(frozen=True)
class Canary:
    client: Client
    reference: Reference
    replies: int = 3
    max_tokens: int | None = None
    temperature: float | None = None  # None takes the server's, as most clients do
    seed: int | None = None
    chat: bool = True
    rollout: bool = False
    tenant: str | None = None  # whose API key the client holds, where the user says so
    policy: Policy | None = None  # in place of the config's

    def findings(self) -> Iterator[Finding]:
        """A wrong model or API key is bad input, but one tenant's must not end the others' checks."""
        try:
            _ = self.client.model
            status = self.client.status()
        except ServerError as error:
            lacks_a_key = error.status == 503
            if not lacks_a_key and (self.tenant is None or error.status is None):
                raise
            yield Finding("key" if lacks_a_key else "access", False, str(error), tenant=self.tenant)
            return
        tenant = self.tenant or (status.tenant if status else None)
        yield from (replace(finding, tenant=tenant) for finding in self._findings(status, tenant))

    def _findings(self, status: Status | None, tenant: str | None) -> Iterator[Finding]:
        if problem := self._identity_problem(status):
            yield Finding("access", False, problem)
            return
        yield self._key_finding(status)
        is_identified = status is not None or tenant is not None
        policies = {self.policy} if self.policy else self.reference.policies(tenant, is_identified)
        wanted = policies.pop() if len(policies) == 1 else None
        yield from self._policy_findings(status, wanted)
        policy = wanted or (status.policy if status else None)
        of_others = self.reference.keys_of_others(tenant) if is_identified else []
        for asked, expected in (EXPECTED[policy] if policy else UNDER_ANY_POLICY).items():
            yield Finding(_REQUESTS[asked], *self._judge(asked, expected, of_others))

    def _identity_problem(self, status: Status | None) -> str | None:
        if self.tenant is None:
            return None
        if status and status.tenant != self.tenant:
            return f"the server takes this API key for that of {status.tenant or 'no tenant'}"
        config = self.reference.config
        return "the config has no such tenant" if config and self.tenant not in config.tenants else None

    def _key_finding(self, status: Status | None) -> Finding:
        listed = self.reference.listed
        if status is None:
            return unseen("key", "GET /v1/watermark is not there, so only the replies show the key")
        if problem := status.key_problem(listed):
            return Finding("key", False, problem)
        key_id = status.keys_in(listed)[0]
        state = listed.keys[key_id].state
        passed = state == "active" or (state == "standby" and self.rollout)
        detail = f"{key_id}, fingerprint {status.key_fingerprint}, {state} in the config"
        return Finding("key", passed, detail if passed or state == "retired" else f"{detail}{_ROLLOUT_HINT}")

    def _policy_findings(self, status: Status | None, wanted: Policy | None) -> Iterator[Finding]:
        if status and wanted:
            source = "--policy" if self.policy else "the config"
            differs = "" if status.policy == wanted else f", but {source} says {wanted}"
            yield Finding("policy", not differs, f"{status.policy!r}{differs}")
        elif status:
            yield unseen(
                "policy", f"{status.policy!r} by the server's own word; --policy says what it should be"
            )
        elif wanted is None:
            remedy = "--tenant or --policy" if self.reference.config else "--policy"
            yield unseen("policy", f"nothing here tells it, so only an opt-in is tried; pass {remedy}")

    def _judge(self, asked: bool | None, expected: Outcome, of_others: Collection[str]) -> tuple[bool, str]:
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
        standby = () if self.rollout else self.reference.listed.in_state("standby")
        return judge_texts(self.reference.detector, texts, expected, standby, of_others)

    def _reply(self, number: int, asked: bool | None) -> str:
        prompt = (
            f"Write a short story about {_SUBJECTS[number % len(_SUBJECTS)]} who finds something strange."
        )
        seed = None if self.seed is None else self.seed + number
        given = {"watermarking": asked, "temperature": self.temperature, "seed": seed}
        fields = {name: value for name, value in given.items() if value is not None}
        weak = any(
            key.scheme == "paper" and key.state == "active" for key in self.reference.listed.keys.values()
        )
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


def left_out(reference: Reference, checked: Collection[str | None]) -> Iterator[Finding]:
    """A tenant can be refused while all others are served, so each needs a probe of its own."""
    if reference.config is None:
        yield unseen("tenants", "any without a probe, as the verifier does not list them")
        return
    served = [name for name, tenant in reference.config.tenants.items() if not tenant.revoked]
    if unchecked := [name for name in served if name not in checked]:
        yield unseen("tenants", f"no probe was given for {', '.join(unchecked)}")


def judge_texts(
    detector: Detector | RemoteDetector,
    texts: list[str],
    expected: Outcome,
    standby: Collection[str] = (),
    of_others: Collection[str] = (),
) -> tuple[bool, str]:
    """Whether `texts` are all marked or all unmarked, as `expected`, and the evidence."""
    *alone, together = detector.detect_many(map(Document, [*texts, "\n\n".join(texts)]))
    if errors := [each.error for each in [together, *alone] if each.error]:
        raise DipmarkError(f"A reply could not be judged: {errors[0]}")
    evidence = f"{together.scored_tokens} tokens, log10 p = {together.log10_p:.1f}"
    if together.verdict == "too_short":
        return False, f"too little visible text to judge ({evidence}); raise --max-tokens"
    found = [each for each in [together, *alone] if each.verdict == "watermarked"]
    if expected == "unmarked":
        # A canary runs all day, so a false alarm must be far rarer than the detector's own.
        if any(each.p_value <= each.threshold / 100 for each in found):
            return False, f"marked, but the policy says unmarked ({evidence})"
        return True, f"unmarked ({evidence})"
    if together.verdict != "watermarked":
        return False, f"no mark found ({evidence}): it is off, or sampling is too near greedy to carry it"
    if blank := sum(each.verdict == "not_detected" and each.p_value > LEAST_TRACE for each in alone):
        return False, f"no mark found in {blank} of {len(alone)} replies: check each replica"
    if retired := [each.key_id for each in found if each.key_retired]:
        return False, f"marked with key {retired[0]}, which is retired ({evidence})"
    if foreign := [each.key_id for each in found if each.key_id in of_others]:
        return False, f"marked with key {foreign[0]}, which is not this tenant's ({evidence})"
    if stale := [each.key_id for each in found if each.key_id in standby]:
        return False, f"marked with key {stale[0]}, which is not active ({evidence}){_ROLLOUT_HINT}"
    return True, f"marked with key {together.key_id} ({evidence})"
