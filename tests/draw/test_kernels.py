"""The kernels against NumPy."""

import numpy as np
import pytest
import torch

from dipmark_vllm.scheme import Sampling, keyed_values
from tests.draw.rig import BACKENDS, ON_GPU, Rig, request, zipf_logits

TEXTURE_KEY = (1, 2, 3)
SETTINGS = [
    Sampling(),
    Sampling(0.7, top_p=0.9),
    Sampling(top_k=20),
    Sampling(0.7, top_k=20, top_p=0.8),
    Sampling(1.5, top_k=256),
    Sampling(top_k=700, top_p=0.99),
    Sampling(0.8, min_p=0.05),
    Sampling(1.3, min_p=0.01, top_k=100, top_p=0.95),
    Sampling(min_p=0.001, top_p=0.5),
    Sampling(0.01, top_p=0.001),
]


def make_row(kind, vocab, rng):
    if kind == "peaked":
        return zipf_logits(rng, vocab, 2.0)
    if kind == "clustered":  # as in a real vocabulary, where frequent tokens are neighbours
        return -np.sort(-zipf_logits(rng, vocab, 1.6))
    if kind == "flat":
        return rng.normal(0, 1, vocab).astype(np.float32)
    if kind == "tied":
        return np.round(zipf_logits(rng, vocab, 1.6))
    if kind == "constant":
        return np.full(vocab, -3, np.float32)
    row = np.full(vocab, -np.inf, np.float32)  # what a grammar leaves
    row[[*rng.choice(vocab - 1, 199, replace=False), vocab - 1]] = rng.normal(0, 2, 200)
    return row


def reference(request, logits):
    tokens, p = request.sampling.distribution(logits)
    marked = np.zeros(len(logits))
    marked[tokens] = request.watermark.reweight(TEXTURE_KEY, tokens, p)
    return tokens, marked


@pytest.mark.parametrize("kind", ["peaked", "clustered", "flat", "tied", "constant", "sparse"])
@pytest.mark.parametrize(
    ("vocab", "dtype"),
    [
        pytest.param(8193, torch.float32, marks=pytest.mark.slow),
        pytest.param(151_936, torch.bfloat16, marks=pytest.mark.slow),
        pytest.param(262_208, torch.float16, marks=pytest.mark.gpu),
    ],
)
def test_distribution_and_token_are_the_references(vocab, dtype, kind):
    rng = np.random.default_rng(vocab)
    settings = SETTINGS * (20 if ON_GPU else 1)
    logits = torch.tensor(np.array([make_row(kind, vocab, rng) for _ in settings])).to(dtype)
    schemes = rng.choice(["layered", "paper"], len(settings))
    requests = [request(row, sampling, scheme=schemes[row]) for row, sampling in enumerate(settings)]
    rig = Rig("triton", vocab, len(requests))
    for slot, each in enumerate(requests):
        rig.admit(slot, each)
    drawn = rig.draw(logits)

    for each, row, token, actual in zip(
        requests, logits.float().numpy(), drawn, rig.distributions(len(requests)), strict=True
    ):
        survivors, expected = reference(each, row)
        assert actual[survivors].sum() == pytest.approx(1, abs=1e-5), each
        assert np.count_nonzero(actual) == np.count_nonzero(actual[survivors]), each
        assert actual[token] > 0
        if len(survivors) <= 256:
            assert np.abs(actual - expected).sum() / 2 < 1e-4, each
            assert token == each.next_token(row, 2, TEXTURE_KEY), each


@pytest.mark.parametrize("window", range(1, 9))
def test_every_window_and_layer_count(window):
    logits = np.random.default_rng(window).normal(0, 1, (1, 100)).astype(np.float32)
    each, tokens = request(window, window=window, layers=4 * window - 3), range(262_000, 262_000 + window)
    rig = Rig("triton", 100, 1)
    rig.admit(0, each, tokens)
    rig.draw(logits)
    expected = each.watermark.reweight(list(tokens), *each.sampling.distribution(logits[0]))
    np.testing.assert_allclose(rig.distributions(1)[0], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.7, 0.01, 20, 0.9), Sampling(top_p=0.9)])
def test_broken_rows_yield_tokens_and_spare_their_neighbours(backend, sampling):
    vocab, rng = 8193, np.random.default_rng(0)
    logits = np.array([zipf_logits(rng, vocab, 3.0) for _ in range(8)])
    logits[1], logits[2], logits[3], logits[4] = np.nan, -np.inf, np.inf, np.finfo(np.float32).min
    logits[5, 77], logits[6, ::2] = np.inf, np.nan
    rig = Rig(backend, vocab, 8)
    for slot in range(8):
        rig.admit(slot, request(slot, sampling))
    drawn = rig.draw(logits)
    assert ((drawn >= 0) & (drawn < vocab)).all()
    assert drawn[5] == 77 and drawn[6] % 2 == 1
    assert drawn[[0, 7]].tolist() == rig.draw(logits[[0, 7]], [0, 7]).tolist()


@pytest.mark.parametrize("backend", BACKENDS)
def test_unmarked_rows_keep_every_bit(backend):
    rig = Rig(backend, 1000, 3)
    logits = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)).to(rig.device)
    logits[0, 5] = torch.nan
    before = logits.clone()
    for slot, each in enumerate([request(0), request(1), None]):
        rig.admit(slot, each)
    rig.admit(0, None)  # a recycled slot
    drawn = rig.draw(logits)
    rig.drawer.force(logits, torch.tensor(drawn, device=rig.device))
    assert torch.equal(logits[[0, 2]].view(torch.int32), before[[0, 2]].view(torch.int32))
    assert logits[1].isfinite().nonzero().flatten().tolist() == [drawn[1]]


def green_excess(each, p):
    """Expected green outcomes above chance, for a token drawn from `p`."""
    watermark, tokens = each.watermark, np.flatnonzero(p)
    green = watermark.green(keyed_values(watermark.secret, TEXTURE_KEY, tokens))
    return p[tokens] @ green - watermark.trials_per_token * watermark.green_chance


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["layered", "paper"])
@pytest.mark.parametrize("exponent", [0.0, 1.2, pytest.param(2.5, marks=pytest.mark.gpu)])
def test_resampling_keeps_the_green_excess(scheme, exponent):
    vocab, keys, rng = 8193, 2000 if ON_GPU else 48, np.random.default_rng(1)
    logits = zipf_logits(rng, vocab, exponent)
    requests = [request(number, scheme=scheme) for number in range(keys)]
    rig = Rig("triton", vocab, keys)
    for slot, each in enumerate(requests):
        rig.admit(slot, each)
    rig.draw(np.tile(logits, (keys, 1)))
    exact = np.array([green_excess(each, reference(each, logits)[1]) for each in requests])

    def kept(distributions):
        """The share of the excess kept, and twice its standard error."""
        loss = exact - [green_excess(each, p) for each, p in zip(requests, distributions, strict=True)]
        return 1 - loss.mean() / exact.mean(), 2 * loss.std() / keys**0.5 / exact.mean()

    def with_four_particles(each):
        tokens = rng.choice(vocab, 4, p=each.sampling.distribution(logits)[1])
        return np.bincount(tokens, each.watermark.reweight(TEXTURE_KEY, tokens, np.full(4, 0.25)), vocab)

    share, error = kept(rig.distributions(keys))
    print(f"{scheme}, exponent {exponent}: {share:.4f} ± {error:.4f} of the green excess")
    assert share + (-error if ON_GPU else error) >= 0.97  # only a GPU affords the keys for the strict side
    assert sum(kept(map(with_four_particles, requests))) < 0.97
