"""The processor inside vLLM's real sampler."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from dipmark_vllm.draw import triton_drawer
from dipmark_vllm.draw.kernels import fields
from dipmark_vllm.scheme import Request, Sampling, draw
from tests.draw.rig import DEVICE, Rig, request
from tests.engine.rig import KEYS, SamplingParams, sampler_rig, validated

VOCAB = 600
LOGITS = np.random.default_rng(0).normal(-3, 1, VOCAB).astype(np.float32)
LOGITS[[17, 599, 3, 250, 251, 90]] = 4, 3.6, 3.1, 2.9, 2.2, 2
SETTINGS = [
    Sampling(1.2),  # every token survives, so the kernels resample
    Sampling(1.5, top_p=0.9),  # and here most do
    Sampling(top_k=4),
    Sampling(0.7, top_p=0.9),
    Sampling(min_p=0.2),
    Sampling(0.8, top_k=5, top_p=0.85),
    Sampling(1.3, min_p=0.05, top_k=20, top_p=0.8),
]


def vllms_distribution(sampling):
    rig = sampler_rig("vllm", [SamplingParams(**asdict(sampling))], [[1]], VOCAB)
    processed = rig.sampler.apply_sampling_params(torch.tensor(LOGITS[None], device=DEVICE), *rig.layout)
    return processed[0].double().softmax(0).cpu().numpy()


def follows(tokens, p):
    """No token outside the nucleus, and a chi-squared test over bins of at least an eighth of the mass."""
    order = np.argsort(-p)
    bins = np.empty(VOCAB, int)
    bins[order] = np.unique(np.minimum((np.cumsum(p[order]) - p[order]) // 0.125, 7), return_inverse=True)[1]
    expected = np.bincount(bins, p)
    observed = np.bincount(bins[tokens], minlength=len(expected))
    return bool((p[tokens] > 0).all()), chisquare(
        observed[expected > 0], len(tokens) * expected[expected > 0]
    )[1] > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
@pytest.mark.parametrize("scheme", ["layered", "paper"])
@pytest.mark.parametrize("backend", ["numpy", pytest.param("triton", marks=pytest.mark.gpu)])
def test_over_keys_the_draw_is_vllms(backend, scheme, sampling):
    keys = 1000 if backend == "numpy" else 20_000
    rig = Rig(backend, VOCAB, keys)
    for slot in range(keys):
        rig.admit(slot, request(slot, sampling, scheme=scheme))
    assert follows(rig.draw(np.tile(LOGITS, (keys, 1))), vllms_distribution(sampling)) == (True, True)


def distance_of_the_particles(sampling):
    """Total variation from vLLM's distribution, over runs of 50 ids, where no reweight applies."""
    seeds = 4
    rig = Rig("triton", VOCAB, seeds)
    for slot in range(seeds):
        rig.admit(slot, request(slot, sampling, prompt_length=3))
    rig.draw(np.tile(LOGITS, (seeds, 1)))
    gaps = rig.distributions(seeds).mean(0) - vllms_distribution(sampling)
    return np.abs(gaps.reshape(-1, 50).sum(1)).sum() / 2


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_the_kernels_reweight_vllms_distribution(sampling):
    """tests/draw shows that the reweight of the particles is the unbiased one of `scheme/`."""
    assert distance_of_the_particles(sampling) < 0.002


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SETTINGS[:2], ids=str)
def test_the_control_that_halves_the_tail_fails(sampling, monkeypatch):
    launch = triton_drawer.reweight_kernel

    class HalvingTheTail:
        def __getitem__(self, grid):
            def halved(*arguments, **options):
                masses = arguments[-2]
                masses[:, fields.EXACT.value :] /= 2
                launch[grid](*arguments, **options)

            return halved

    monkeypatch.setattr(triton_drawer, "reweight_kernel", HalvingTheTail())
    assert distance_of_the_particles(sampling) > 0.02


@pytest.mark.parametrize("scheme", ["layered", "paper"])
def test_the_control_that_reweights_before_truncation_fails(scheme):
    sampling, rng, drawn = Sampling(0.7, top_p=0.9), np.random.default_rng(0), []
    tokens, p = Sampling().distribution(LOGITS)
    for number in range(1000):
        with np.errstate(divide="ignore"):
            early = np.log(request(number, scheme=scheme).watermark.reweight((1, 2, 3), tokens, p).clip(0))
        drawn.append(draw(*sampling.distribution(early), rng.random()))
    assert not all(follows(np.array(drawn), vllms_distribution(sampling)))


DIRECT = [{"temperature": 0.7, "top_p": 0.9}, {"top_k": 30, "extra_args": {"dipmark_key": "other"}}]
MARKED = [*DIRECT, {"min_p": 0.01, "logit_bias": {5: 7.0}}]
UNPROCESSED = [{"temperature": 0}, {"watermarking": False}]
UNMARKED = [*UNPROCESSED, {"watermarking": False, "top_k": 50}, {"top_k": 1}]
# The fast path takes another way for each.
MIXES = {
    "few marked": (MARKED + UNMARKED) * 2,
    "few marked, others raw": (DIRECT + UNPROCESSED) * 2,
    "most marked": DIRECT * 9 + UNMARKED + MARKED + DIRECT * 8,
    "all marked": DIRECT,
}


@pytest.mark.parametrize("use_kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("path", "mix"), [("plain", "few marked"), *(("fast", mix) for mix in MIXES)])
def test_a_mixed_batch(path, mix, use_kernels):
    """Marked rows get the reference's token on both paths; the others get what vLLM alone gives them."""
    settings = MIXES[mix]
    params = [validated(seed=seed, **each) for seed, each in enumerate(settings)]
    sent = [repr(each) for each in params]
    rng = np.random.default_rng(1)
    replies, logits = (
        rng.integers(0, VOCAB, (len(params), 5)).tolist(),
        rng.normal(0, 2, (len(params), VOCAB)),
    )
    logits = torch.tensor(logits, device=DEVICE).float()

    expected = sampler_rig("vllm", params, replies, VOCAB).next_tokens(logits.clone()).tolist()
    for row, each in enumerate(params):
        if settings[row] in MARKED:
            watermark = KEYS[each.extra_args.get("dipmark_key", "main")].watermark
            sampling = Sampling(each.temperature, each.min_p, each.top_k, each.top_p)
            biased = logits[row].cpu().numpy() + 7.0 * (np.arange(VOCAB) == 5) * bool(each.logit_bias)
            expected[row] = Request(watermark, sampling, row, 1).next_token(
                biased, 5, replies[row][-watermark.window :]
            )
    raw, rig = logits.clone(), sampler_rig(path, params, replies, VOCAB, use_kernels)
    processed = rig.sampler.needs_logits_processing.copy()
    assert rig.next_tokens(logits).tolist() == expected
    assert (rig.sampler.needs_logits_processing == processed).all()  # a step with drafts relies on it
    assert torch.equal(logits, raw)  # raw logprobs are taken from these
    assert [repr(each) for each in params] == sent


@pytest.mark.parametrize("path", ["plain", "fast"])
def test_a_batch_without_a_marked_request_launches_nothing(path):
    rig = sampler_rig(
        path, [validated(watermarking=False, top_k=5), validated(temperature=0)], [[1], [2]], VOCAB
    )
    rig.sampler.logits_processors[-1].drawer = None
    assert rig.next_tokens(torch.tensor(np.tile(LOGITS, (2, 1)), device=DEVICE))[1] == 17


@pytest.mark.gpu
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("path", ["plain", "fast"])
def test_a_step_never_waits_for_the_gpu(path, mix):
    params = [validated(**each) for each in MIXES[mix]]
    rig = sampler_rig(path, params, [[1, 2, 3]] * len(params), VOCAB)
    logits = torch.tensor(np.tile(LOGITS, (len(params), 1)), device=DEVICE)
    expected = rig.next_tokens(logits)
    torch.cuda.set_sync_debug_mode("error")
    try:
        rig.sampler.apply_staged_writes()
        again = rig.next_tokens(logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(again, expected)


@pytest.mark.slow
def test_a_large_history_lives_in_host_memory(monkeypatch):
    monkeypatch.setattr(triton_drawer, "MAX_DEVICE_HISTORY_BYTES", 0)
    first_visit, second_visit = [4, 5, 6, 7, 8, 9], [7, 8, 9, 7, 8, 9]
    rig = sampler_rig("fast", [validated(seed=0)] * 2, [first_visit, second_visit], 200, use_kernels=True)
    drawn = rig.next_tokens(torch.zeros(2, 200, device=DEVICE)).tolist()

    each = Request(KEYS["main"].watermark, Sampling(), 0, 1)
    assert drawn == [each.next_token(np.zeros(200), 6, key) for key in ([7, 8, 9], None)]
    assert drawn[0] != drawn[1]
    assert rig.sampler.logits_processors[-1].drawer.host_memory.owners[0].gpu.any()


@pytest.mark.parametrize("use_kernels", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", ["plain", "fast"])
@pytest.mark.parametrize("columns", [VOCAB + 24, VOCAB - 24])
def test_logits_of_another_width_than_the_vocabulary(columns, path, use_kernels):
    """Molmo's are wider. Here the further columns would win, and so would what lies behind a narrow row."""
    logits = torch.full((2, VOCAB + 24), 50.0, device=DEVICE)
    logits[:, : min(columns, VOCAB)] = 0
    logits = logits[:, :columns]
    rig = sampler_rig(path, [validated(seed=0, top_k=50)] * 2, [[7, 8, 9]] * 2, VOCAB, use_kernels)
    each = Request(KEYS["main"].watermark, Sampling(top_k=50), 0, 1)
    expected = each.next_token(np.zeros(min(columns, VOCAB)), 3, [7, 8, 9])

    assert rig.next_tokens(logits).tolist() == [expected] * 2
    for_verification = rig.sampler.apply_sampling_params(logits, *rig.layout)
    assert (for_verification != -torch.inf).nonzero().tolist() == [[0, expected], [1, expected]]
