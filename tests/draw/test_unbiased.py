"""The mean over every outcome of the hash is the unmarked distribution, with no sampling error.

For a few tokens and layers, texture keys are found that give each pattern of green bits, or each order, once.
"""

import math
from dataclasses import replace

import numpy as np
import pytest

from dipmark_vllm.scheme import Sampling, keyed_values
from tests.draw.rig import Rig, request

VOCAB = 64
TOLERANCE = 1e-5
LIKELIEST = [41, 7, 63]
LOGITS = np.full(VOCAB, -1.5, np.float32)
LOGITS[LIKELIEST] = [5, 4.25, 3.5]
# Each keeps the likeliest three, and still does when its temperature is a fifth higher.
SETTINGS = [Sampling(0.7, top_k=3), Sampling(0.8, top_p=0.93), Sampling(1.3, min_p=0.05)]


def one_texture_key_for_each_outcome(watermark):
    candidates = np.random.default_rng(0).integers(0, 1000, (20_000, watermark.window))
    h = np.stack(
        [keyed_values(watermark.secret, candidates, np.full(len(candidates), token)) for token in LIKELIEST],
        1,
    )
    if watermark.scheme == "paper":
        outcomes, count = h.argsort(1), math.factorial(len(LIKELIEST))
    else:
        outcomes, count = h % 2**watermark.layers, 2 ** (watermark.layers * len(LIKELIEST))
    _, firsts = np.unique(outcomes, axis=0, return_index=True)
    assert len(firsts) == count
    return candidates[firsts].tolist()


def marked_by_numpy(each, texture_keys):
    tokens, p = each.sampling.distribution(LOGITS)
    marked = np.zeros((len(texture_keys), VOCAB))
    marked[:, tokens] = [each.watermark.reweight(texture_key, tokens, p) for texture_key in texture_keys]
    return marked


def marked_by_kernels(each, texture_keys):
    rig = Rig("triton", VOCAB, len(texture_keys))
    for slot, texture_key in enumerate(texture_keys):
        rig.admit(slot, each, texture_key)
    rig.draw(np.tile(LOGITS, (len(texture_keys), 1)))
    return rig.distributions(len(texture_keys))


def unmarked(temperature):
    """Worked out apart from `Sampling`, which is under test."""
    p = np.zeros(VOCAB)
    p[LIKELIEST] = np.exp(LOGITS[LIKELIEST].astype(float) / temperature)
    return p / p.sum()


@pytest.mark.parametrize("scheme", ["layered", "paper"])
@pytest.mark.parametrize(
    ("mark", "layers", "sampling"),
    [
        *((marked_by_numpy, 3, sampling) for sampling in SETTINGS),
        pytest.param(marked_by_kernels, 2, SETTINGS[0], marks=pytest.mark.slow),
        *(pytest.param(marked_by_kernels, 3, sampling, marks=pytest.mark.gpu) for sampling in SETTINGS),
    ],
)
def test_the_mean_is_unmarked_and_a_wrong_temperature_is_caught(mark, layers, sampling, scheme):
    each = request(0, sampling, scheme=scheme, layers=layers)
    texture_keys, expected = one_texture_key_for_each_outcome(each.watermark), unmarked(sampling.temperature)

    marked = mark(each, texture_keys)
    assert np.abs(marked.mean(0) - expected).max() < TOLERANCE
    assert np.abs(marked - expected).max() > 0.1  # or doing nothing would pass

    too_hot = replace(each, sampling=replace(sampling, temperature=1.2 * sampling.temperature))
    assert np.abs(mark(too_hot, texture_keys).mean(0) - expected).max() > 1000 * TOLERANCE
