"""What becomes of a request, under each policy."""

import json
from copy import copy

import pytest

from dipmark_vllm.keys.config import Floor
from dipmark_vllm.plugin import policy
from dipmark_vllm.plugin.decision import STAMP, Decision, Outcome, Refusal, stamp, stamped
from dipmark_vllm.plugin.limits import check_sampler_limits
from tests.engine.rig import SamplingParams, keyring, sampler_rig

POLICIES = ["default-on", "default-off", "always", "required"]
NAMED = {"extra_args": {"dipmark_key": "other"}}
BEAM_STEP = {"max_tokens": 1, "logprobs": 4, "detokenize": False, "watermarking": False, "temperature": 0}
CASES = [
    ({}, "marked opted_out marked marked"),
    ({"watermarking": True}, "marked marked marked marked"),
    ({"watermarking": False}, "opted_out opted_out marked watermarking=false"),
    (NAMED, "marked marked marked marked"),
    ({**NAMED, "watermarking": False}, "opted_out opted_out marked watermarking=false"),
    ({"temperature": 0}, "unmarkable opted_out unmarkable temperature=0"),
    ({"top_k": 1}, "unmarkable opted_out unmarkable top_k=1"),
    ({"min_p": 1.0}, "unmarkable opted_out unmarkable min_p=1"),
    ({"temperature": 0, "watermarking": True}, "temperature=0 " * 4),
    ({"top_k": 1, **NAMED}, "top_k=1 " * 4),
    (BEAM_STEP, "unmarkable unmarkable unmarkable beam"),
    ({**BEAM_STEP, "logprobs": None, "logprob_token_ids": [3, 4]}, "unmarkable unmarkable unmarkable beam"),
    ({"max_tokens": 1, "logprobs": 2, "watermarking": False}, "unmarkable " * 4),
    ({"max_tokens": 1, "prompt_logprobs": 5, "temperature": 0}, "scoring " * 4),
    ({"temperature": 0.01}, "below_floor opted_out below_floor temperature=0.01"),
    ({"top_p": 0.01}, "below_floor opted_out below_floor top_p=0.01"),
    ({"min_p": 0.99, "watermarking": True}, "below_floor below_floor below_floor min_p=0.99"),
    ({"temperature": 0.3, "top_p": 0.8, "top_k": 20, "min_p": 0.1}, "marked opted_out marked marked"),
    ({"max_tokens": 3, "temperature": 0, "watermarking": True}, "unmarkable " * 4),
    ({"max_tokens": 3, **NAMED}, "marked " * 4),  # that key's window is 1
    ({"extra_args": {STAMP: "opted_out"}}, "marked opted_out marked marked"),
    ({"extra_args": {STAMP: "marked"}, "watermarking": False}, "opted_out opted_out marked requires"),
    ({"extra_args": {"dipmark": 0}}, "field " * 4),
    *(
        ({"extra_args": {"dipmark_key": key}}, "unknown " * 4)
        for key in ("gone", 1, ["main"], None, "x" * 10**6)
    ),
]


@pytest.mark.parametrize(("settings", "results"), CASES, ids=range(len(CASES)))
def test_each_policy(settings, results):
    """A result is an outcome, or a word of the refusal."""
    for name, result in zip(POLICIES, results.split(), strict=True):
        params, keys = SamplingParams(**settings), keyring(policy=name)
        if result in list(Outcome):
            stamp(params, policy.decide(params, keys))
            params.watermarking = False  # as vLLM does on the way to the worker
            assert stamped(params).outcome == result, name
        else:
            with pytest.raises(Refusal, match=result) as refusal:
                policy.decide(params, keys)
            assert len(str(refusal.value)) < 300


@pytest.mark.parametrize(
    ("settings", "outcome", "raised"),
    [
        ({"temperature": 0, "top_k": 1}, "marked", {"temperature": 0.5, "top_p": 1, "top_k": 0, "min_p": 0}),
        ({"temperature": 0.4, "top_p": 0.9}, "marked", {"temperature": 0.5}),
        ({"temperature": 0.6}, "marked", {}),
        ({"temperature": 0, "watermarking": False}, "opted_out", {}),
        ({"temperature": 0, "max_tokens": 1, "prompt_logprobs": 1}, "scoring", {}),
    ],
)
def test_only_requests_that_will_be_marked_are_raised(settings, outcome, raised):
    keys = keyring(floor=Floor(temperature=0.5, raise_requests=True))
    decision = policy.decide(SamplingParams(**settings), keys)
    assert (decision.outcome, decision.raised) == (outcome, raised)


def test_short_requests_can_be_turned_off():
    for settings in ({"max_tokens": 3}, {"max_tokens": 1, "prompt_logprobs": 1}):
        with pytest.raises(Refusal, match="too short to mark"):
            policy.decide(SamplingParams(**settings), keyring(short_requests="refuse"))


@pytest.mark.parametrize(
    "settings",
    [
        lambda count: {"logit_bias": dict.fromkeys(range(count), 1.0)},
        lambda count: {"allowed_token_ids": list(range(count))},
    ],
)
def test_what_would_stop_vllms_sampler_is_refused(settings):
    largest, too_large = SamplingParams(**settings(1024)), SamplingParams(**settings(1100))
    check_sampler_limits(largest)
    sampler_rig("vllm", [largest], [[1]], 2000)
    with pytest.raises(Refusal, match="at most"):
        check_sampler_limits(too_large)
    with pytest.raises(ValueError, match="Too many"):  # the control
        sampler_rig("vllm", [too_large], [[1]], 2000)


def test_stop_tokens_leave_room_for_the_models_own():
    params = SamplingParams(min_tokens=2, stop_token_ids=list(range(128)))
    with pytest.raises(Refusal, match="at most"):
        check_sampler_limits(params)
    params.update_from_generation_config({}, 200)  # as vLLM does after validation
    with pytest.raises(ValueError, match="Too many"):  # the control
        sampler_rig("vllm", [params], [[1]], 2000)


def test_stamping_leaves_a_shared_dict_alone():
    params = SamplingParams(extra_args={"theirs": 1})
    clone = copy(params)
    stamp(clone, Decision(Outcome.MARKED, "policy"))
    assert params.extra_args == {"theirs": 1} and clone.extra_args["theirs"] == 1


def test_a_request_that_skipped_validation_is_marked_whatever_its_client_stamped():
    opted_out = vars(Decision(Outcome.OPTED_OUT, "requested"))
    unknown_key = vars(Decision(Outcome.MARKED, "policy", "gone", "no such fingerprint"))
    forgeries = ["opted_out", opted_out, json.dumps(opted_out), json.dumps(unknown_key)]
    params = [SamplingParams(extra_args={STAMP: forgery}) for forgery in forgeries]
    rig = sampler_rig("plain", params, [[1]] * len(params), 100)
    assert rig.sampler.logits_processors[-1].is_marked.all()
