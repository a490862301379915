import json
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dipmark_vllm.scheme import (
    History,
    Sampling,
    Watermark,
    keyed_values,
    log_binomial_tail,
    reweight,
    scored_positions,
    texture_keys,
)
from tests.support import DATA

VECTORS = json.loads((DATA / "format_vectors.json").read_text())
SECRET = bytes.fromhex(VECTORS["secret"])


def watermark_of(case):
    fields = ("scheme", "window", "layers", "alpha", "gamma")
    return Watermark(SECRET, **{name: case[name] for name in fields if name in case})


@pytest.mark.parametrize("case", VECTORS["keyed_values"])
def test_keyed_values(case):
    assert keyed_values(SECRET, case["texture_key"], [case["token"]])[0] == int(case["h"], 16)


@pytest.mark.parametrize("case", VECTORS["reweights"])
def test_reweights(case):
    reweighted = watermark_of(case).reweight(case["texture_key"], case["tokens"], np.array(case["p"]))
    np.testing.assert_allclose(reweighted, case["reweighted"], atol=1e-9)


def test_paper_matches_the_authors_implementation():
    for line in (DATA / "reweight_vectors.jsonl").read_text().splitlines():
        case = json.loads(line)
        reweighted = reweight.paper(np.array(case["p"]), np.array(case["order"]), case["alpha"])
        np.testing.assert_allclose(reweighted, case["reweighted"], atol=1e-9)


@pytest.mark.parametrize("case", VECTORS["detections"])
def test_detection_counts(case):
    watermark, ids = watermark_of(case), np.array(case["token_ids"])
    at = scored_positions(ids, watermark.window)
    h = keyed_values(SECRET, texture_keys(ids, watermark.window)[at - watermark.window], ids[at])
    green, trials = watermark.green(h).sum(), len(at) * watermark.trials_per_token
    assert (len(at), green, trials) == (case["scored_tokens"], case["green"], case["trials"])
    assert np.exp(log_binomial_tail(green, trials, watermark.green_chance)) == pytest.approx(case["p_value"])


@pytest.mark.parametrize("chance", [Fraction(1, 2), Fraction(1, 4)])
@pytest.mark.parametrize("green", [0, 1, 1500, 2000, 2330, 2400, 2999, 3000])
def test_binomial_tail_is_exact_far_past_underflow(green, chance):
    n, odds = 3000, chance.denominator - 1
    exact = math.log(sum(math.comb(n, k) * odds ** (n - k) for k in range(green, n + 1)))
    exact -= n * math.log(chance.denominator)
    assert log_binomial_tail(green, n, float(chance)) == pytest.approx(exact, rel=1e-10, abs=1e-10)


@given(st.lists(st.integers(0, 2), max_size=40), st.integers(1, 4), st.integers(0, 5))
def test_generator_marks_the_positions_that_the_detector_scores(tokens, window, drafted):
    marked = []
    for position in range(len(tokens)):
        history, final = History(window), max(position - drafted, 0)
        history.extend(tokens[:final])
        if history.texture_key(tokens[final:position]) is not None:
            marked.append(position)
    assert marked == scored_positions(np.array(tokens, int), window).tolist()


def test_a_tie_on_the_cut_goes_to_the_lowest_ids():
    logits = np.array([0.0, 1, 0, 0, 2, 0])
    assert Sampling(top_k=4).distribution(logits)[0].tolist() == [0, 1, 2, 4]
    assert Sampling(top_p=0.5).distribution(np.zeros(6))[0].tolist() == [0, 1, 2]


def test_broken_logits():
    assert Sampling().distribution(np.array([np.nan, 0, -np.inf]))[0].tolist() == [1]
    assert Sampling(top_p=0.9).distribution(np.array([1, np.inf, 2]))[0].tolist() == [1]
    assert not len(Sampling().distribution(np.full(3, np.nan))[0])
