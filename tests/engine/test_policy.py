from copy import copy
from dataclasses import replace

import pytest

from dipmark_vllm.plugin import policy
from tests.engine.rig import SERVED, SamplingParams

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
    ({"max_tokens": 1, "logprobs": 2, "watermarking": False}, "unmarkable " * 4),  # scoring
    ({"max_tokens": 3, "temperature": 0, "watermarking": True}, "unmarkable " * 4),
    ({"max_tokens": 3, **NAMED}, "marked " * 4),  # that key's window is 1
    ({"extra_args": {policy.STAMP: "opted_out"}}, "marked opted_out marked marked"),
    ({"extra_args": {policy.STAMP: "marked"}, "watermarking": False}, "opted_out opted_out marked requires"),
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
        params, served = SamplingParams(**settings), replace(SERVED, policy=name)
        if result in list(policy.Outcome):
            policy.stamp(params, policy.decide(params, served))
            params.watermarking = False  # as vLLM does on the way to the worker
            assert policy.outcome_of(params, served) == result, name
        else:
            with pytest.raises(ValueError, match=result) as refusal:
                policy.decide(params, served)
            assert len(str(refusal.value)) < 300


def test_stamping_leaves_a_shared_dict_alone():
    params = SamplingParams(extra_args={"theirs": 1})
    clone = copy(params)
    policy.stamp(clone, policy.Outcome.MARKED)
    assert params.extra_args == {"theirs": 1} and clone.extra_args["theirs"] == 1


def test_a_request_without_a_stamp_gets_the_default():
    outcomes = [policy.outcome_of(SamplingParams(), replace(SERVED, policy=name)) for name in POLICIES]
    assert outcomes == ["marked", "opted_out", "marked", "marked"]
