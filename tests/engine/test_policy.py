"""What becomes of a request, under each policy."""

import json
import math
from copy import copy

import msgspec
import pytest
import torch

from dipmark_vllm.keys.config import Floor, KeyConfig, Tenant
from dipmark_vllm.keys.keyring import Keyring
from dipmark_vllm.plugin.deciding import policy
from dipmark_vllm.plugin.deciding.decision import STAMP, Decision, Outcome, Refusal, stamp, stamped
from dipmark_vllm.plugin.deciding.limits import check_sampler_limits
from tests.draw.rig import DEVICE
from tests.engine.rig import KEYS, SamplingParams, keyring, sampler_rig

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
    ({"temperature": 0.3}, "below_floor opted_out below_floor temperature=0.3"),
    ({"temperature": 0.6, "top_p": 0.8, "top_k": 20, "min_p": 0.1}, "marked opted_out marked marked"),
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


def test_a_tenants_floor_changes_no_other_tenants_requests():
    floors = {"plain": {}, "classifier": {"raise_requests": False}, "writer": {"temperature": 0.9}}
    tenants = {name: Tenant(floor=floor) for name, floor in floors.items()}
    keys = keyring(floor=Floor(temperature=0.5, raise_requests=True), tenants=tenants)
    greedy = [policy.decide(SamplingParams(temperature=0), keys, policy.Caller(name)) for name in floors]
    assert [(each.outcome, each.raised.get("temperature")) for each in greedy] == [
        ("marked", 0.5),
        ("unmarkable", None),
        ("marked", 0.9),
    ]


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


EXTREMES = [-(2**63) - 1, -(2**63), -2, 2**30, 2**31 - 1, 2**31, 2**63 - 1, 2**63, 2**64 - 1, 2**64]
EXTREMES += [1e-300, 1e-40, 1e39, 1e300, math.inf, -math.inf, math.nan]
# vLLM checks these against the model, or they never leave the API process.
CHECKED_BY_VLLM = {"logprobs", "prompt_logprobs", "routed_experts_prompt_start"}
UNUSED_IN_THE_WORKER = {"stream_interval", "output_text_buffer_length"}


def extreme_settings():
    for field in msgspec.structs.fields(SamplingParams):
        is_a_number = field.type in (int, float, int | None) and not field.name.startswith("_")
        if is_a_number and field.name not in CHECKED_BY_VLLM | UNUSED_IN_THE_WORKER:
            values = [value for value in EXTREMES if isinstance(value, float) == (field.type is float)]
            yield from ({"max_tokens": None, field.name: value} for value in values)
    yield from ({"logit_bias": {3: value}} for value in EXTREMES)


def passes_validation(settings):
    try:
        check_sampler_limits(SamplingParams(**settings))
    except Exception:
        return False
    return True


@pytest.mark.slow
@pytest.mark.filterwarnings("error:overflow encountered in cast")
def test_no_number_that_passes_validation_stops_the_sampler():
    passed = [SamplingParams(**settings) for settings in extreme_settings() if passes_validation(settings)]
    msgspec.msgpack.encode(passed)  # as on the way to the engine
    rig = sampler_rig("vllm", passed, [[1]] * len(passed), 50)
    tokens = rig.next_tokens(torch.zeros(len(passed), 50, device=DEVICE))
    assert len(passed) > 10 and ((tokens >= 0) & (tokens < 50)).all()
    with pytest.raises(OverflowError):  # the control
        sampler_rig("vllm", [SamplingParams(seed=2**64 - 1)], [[1]], 50)


def test_the_seeds_of_further_replies_are_bounded_too():
    assert passes_validation({"seed": 2**63 - 1}) and not passes_validation({"seed": 2**63 - 1, "n": 2})


def test_a_request_that_skipped_validation_never_gets_a_tenants_key():
    keys = {"main": KEYS["main"].model_copy(update={"tenant": "acme"}), "other": KEYS["other"]}

    def key_for(active, **settings):
        config = KeyConfig(format=1, active=active, keys=keys, tenants={"acme": Tenant()}, policy="required")
        return policy.decide(SamplingParams(**settings), Keyring.select(config), policy.UNVALIDATED).key_id

    assert key_for(["main", "other"], extra_args={"dipmark_key": "main"}, watermarking=False) == "other"
    assert key_for(["main"]) is None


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
