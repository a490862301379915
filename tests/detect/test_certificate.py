"""Exhaustive search over small alphabets, where repeated texture keys are common."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from dipmark_vllm.detect import Detector, certificate
from dipmark_vllm.detect.cleaning import CLEANING
from dipmark_vllm.detect.comparisons import DetectorKey
from dipmark_vllm.detect.evidence import count_evidence
from dipmark_vllm.detect.rewriting import rewrite
from dipmark_vllm.scheme import Watermark, log_binomial_tail
from tests.samples import MARKED, simulated


def one_edit_from(text, alphabet):
    for at in range(len(text) + 1):
        yield text[:at] + text[at + 1 :]
        for token in alphabet:
            yield (*text[:at], token, *text[at:])
            yield (*text[:at], token, *text[at + 1 :])


def trials_of(evidence):
    return evidence.statistic.positions.counts * evidence.watermark.trials_per_token


def weigh(watermark, texts):
    return count_evidence(watermark, [np.array(text, np.uint32) for text in texts])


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
        bound = log_binomial_tail(
            before.totals - certificate.green_at_risk(watermark), trials_of(before), 0.5
        )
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
    text = candidates[weigh(watermark, candidates).totals.argmax()]
    before = weigh(watermark, [text])
    log_threshold = log_binomial_tail(before.totals - 6 * watermark.trials_per_token, trials_of(before), 0.5)[
        0
    ]
    assert log_threshold < 0
    assert certificate.certified_edits(watermark, before.totals, trials_of(before), log_threshold) == [2]
    within = {far for near in set(one_edit_from(text, alphabet)) for far in one_edit_from(near, alphabet)}
    assert weigh(watermark, within).log_p.max() <= log_threshold + 1e-9


@pytest.mark.slow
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


LETTERS = "abcdefghijklmnopqrstuvwxyz.,"
ALPHABET = f"{LETTERS} \n>’\u200b"


def marked_letters(watermark, seed, length=54):
    """Words whose every letter is the greenest one that makes a new texture key."""
    rng, text = np.random.default_rng(seed), "ab"
    while len(text) < length:
        options = [" "] if len(text) % 9 == 8 else rng.permutation(list(LETTERS)).tolist()
        ids = [[ALPHABET.index(letter) for letter in text + option] for option in options]
        text += options[weigh(watermark, ids).totals.argmax()]
    return text


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_edit_beats_the_radius_through_cleaning_and_repairs(seed):
    """Every edit of texts that lie at the very edge of each repair, under thresholds that leave no slack."""
    tokenizer = Tokenizer(models.BPE({letter: ALPHABET.index(letter) for letter in ALPHABET} | {"'": 99}, []))
    key = DetectorKey("key", Watermark(bytes([seed] * 16), window=2), tokenizer)
    plain = marked_letters(key.watermark, seed)
    forms = [
        plain,
        plain.replace(" ", "  ", 3),
        plain.replace(" ", "\n> ", 3),
        f"{plain[:34]}\n{plain[35:]}’",
    ]
    certified = uncertified_repairs = 0
    for text, exponent in product(forms, range(1, 30, 2)):
        detector = Detector((key,), threshold=10.0**-exponent)
        result = detector.detect(text)
        near = ["".join(edited) for edited in set(one_edit_from(tuple(text), "a \n>’\u200b"))]
        # An edit counts on the first reading, where cleaning may turn one keystroke into two.
        near = [edited for edited in near if abs(len(rewrite(edited, CLEANING)) - len(text)) <= 1]
        survives = all(each.verdict == "watermarked" for each in detector.detect_batch(near))
        assert survives or not result.certified_edits
        certified += result.certified_edits > 0
        uncertified_repairs += result.verdict == "watermarked" and result.repaired and not survives
    assert certified and uncertified_repairs  # so both the claim and its absence were put to the test


def test_a_verdict_that_only_a_repair_gives_is_not_certified(detector):
    assert detector.detect(MARKED).certified_edits > 0
    repaired = detector.detect(MARKED.replace(" ", "\u202f"))
    assert (repaired.verdict, repaired.certified_edits) == ("watermarked", 0)
