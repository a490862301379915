"""Exhaustive search over small alphabets, where repeated texture keys are common."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from dipmark_vllm.detect import certificate
from dipmark_vllm.detect.evidence import Evidence
from dipmark_vllm.scheme import Watermark, log_binomial_tail
from tests.detect.samples import simulated


def one_edit_from(text, alphabet):
    for at in range(len(text) + 1):
        yield text[:at] + text[at + 1 :]
        for token in alphabet:
            yield (*text[:at], token, *text[at:])
            yield (*text[:at], token, *text[at + 1 :])


def weigh(watermark, texts):
    return Evidence(watermark, [np.array(text, np.uint32) for text in texts], search=False)


def broken_certificates(scheme, window, letters, length):
    """Over every text of this length, every edit and several keys, at the tightest threshold for one edit."""
    texts = list(product(range(letters), repeat=length))
    edited = [set(one_edit_from(text, range(letters))) for text in texts]
    number = {text: n for n, text in enumerate(set().union(*edited))}
    neighbours = np.array([number[text] for near in edited for text in near])
    firsts = np.cumsum([0, *map(len, edited)])[:-1]
    broken = 0
    for seed in range(12):
        watermark = Watermark(bytes([seed] * 16), scheme, window, layers=2)
        before = weigh(watermark, texts)
        worst = np.maximum.reduceat(weigh(watermark, number).log_p[neighbours], firsts)
        bound = log_binomial_tail(before.green - certificate.green_at_risk(watermark), before.trials, 0.5)
        broken += np.sum(worst > bound + 1e-9)
    return broken


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [("paper", 1, 4, 6), ("layered", 1, 4, 6), ("paper", 2, 3, 8), ("layered", 2, 3, 8)], ids=str
)
def test_no_edit_of_any_small_text_beats_the_bound(case, monkeypatch):
    assert broken_certificates(*case) == 0
    # The control is the paper's charge, which ignores that an edit can hide later positions.
    monkeypatch.setattr(certificate, "green_at_risk", lambda mark: (mark.window + 1) * mark.trials_per_token)
    assert broken_certificates(*case) > 0


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["paper", "layered"])
def test_a_radius_of_two_holds_for_every_pair_of_edits(scheme):
    watermark, alphabet = Watermark(bytes(16), scheme, window=1, layers=2), range(11)
    rng = np.random.default_rng(0)
    candidates = [tuple(rng.permutation(10).tolist()) for _ in range(5000)]
    text = candidates[weigh(watermark, candidates).green.argmax()]
    before = weigh(watermark, [text])
    log_threshold = log_binomial_tail(before.green - 6 * watermark.trials_per_token, before.trials, 0.5)[0]
    assert log_threshold < 0
    assert certificate.certified_edits(watermark, before.green, before.trials, log_threshold) == [2]
    within = {far for near in set(one_edit_from(text, alphabet)) for far in one_edit_from(near, alphabet)}
    assert weigh(watermark, within).log_p.max() <= log_threshold + 1e-9


@pytest.mark.parametrize("scheme", ["paper", "layered"])
def test_the_verdict_survives_the_reported_number_of_harmful_edits(detector, scheme):
    key = replace(detector.keys[0], watermark=Watermark(bytes(16), scheme))
    detector = replace(detector, keys=(key,))
    text = simulated(key, 600, free=1)
    radius = detector.detect(text).certified_edits
    assert radius >= 5
    for at in range(4, 8 * radius, 8):
        attempts = [[*text[:at], token, *text[at + 1 :]] for token in range(30)]
        text = attempts[np.argmax([result.log10_p for result in detector.detect_many(attempts)])]
    assert detector.detect(text).verdict == "watermarked"
    assert detector.detect(list(range(400))).certified_edits == 0
