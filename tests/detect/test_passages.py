from dataclasses import replace

import numpy as np
import pytest

from benchmarks.texts import marked_ids, word_tokens
from benchmarks.trials import passage_trials
from dipmark_vllm.detect import evidence, windows
from dipmark_vllm.detect.result import Passage
from tests.samples import HUMAN, MARKED, simulated


def noise(tokens, seed=0):
    return np.random.default_rng(seed).integers(0, 40_000, tokens).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("free", [1.0, 0.6, 0.3])
def test_a_passage_that_just_reaches_1e_10_is_found(detector, english, free):
    found, overlap = passage_trials(detector.keys[0], english, free, trials=300)
    assert found >= 0.95
    assert overlap >= 0.8


def test_offsets_are_into_the_text_as_given(detector):
    before = "\ufeff\r\n" + HUMAN[:5000].replace("e", "e\u0301\u200b").replace(". ", ".\r\n") + "\r\n\r\n"
    pasted = MARKED.replace("\n", "\r\n")
    (passage,) = detector.detect(f"{before}{pasted}\r\n\r\n{HUMAN[5000:]}").passages
    assert abs(passage.start - len(before)) < 150
    assert abs(passage.end - len(before) - len(pasted)) < 150


def test_human_text_between_passages_is_not_highlighted(detector):
    text, true = [], []
    for seed, (gap, length) in enumerate([(0, 200), (120, 300), (3000, 150), (900, 600)]):
        text += noise(gap, seed)
        true.append((len(text), len(text) + length))
        text += simulated(detector.keys[0], length, free=0.8, seed=seed)
    found = [(passage.start, passage.end) for passage in detector.detect(text).passages]
    assert np.shape(found) == np.shape(true)
    assert np.abs(np.subtract(found, true)).max() < 30


def test_many_passages_do_not_pass_for_one_weak_one(detector):
    key = detector.keys[0]
    replies = marked_ids(key.watermark, word_tokens(key.tokenizer), (40, 200))
    text = np.hstack([np.reshape(noise(40 * 500), (40, 500)), replies]).ravel()
    highlighted = np.zeros(len(text), bool)
    for passage in detector.detect(text).passages:
        highlighted[passage.start : passage.end] = True
    human, marked = np.hsplit(highlighted.reshape(40, 700), [500])
    assert human.mean() < 0.05 and marked.mean() > 0.9


def test_a_text_marked_as_a_whole_loses_next_to_nothing(detector):
    text = simulated(detector.keys[0], 800, free=0.2)
    searched, whole = detector.detect(text), replace(detector, passage_search=False).detect(text)
    assert searched.log10_p - whole.log10_p < 0.13
    assert searched.passages == [Passage(0, 800)]


@pytest.mark.parametrize("lengths", [[200, 257, 399], [1000, 1999, 1024]])
def test_the_search_tries_every_window_of_its_family_and_no_other(lengths):
    rng = np.random.default_rng(0)
    sums = rng.normal(size=(3, max(lengths) + 1)).cumsum(1)
    found = windows.best_windows(sums[:, ::4], np.arange(0.0, sums.shape[1], 4)[None], np.array(lengths))
    shapes = [(4, steps) for steps in (5, 6, 7)] + [
        (4 << level, steps) for level in range(9) for steps in range(8, 16)
    ]
    for row, length in enumerate(lengths):
        family = [
            (start, start + step * steps)
            for step, steps in shapes
            for start in range(0, length - step * steps + 1, step)
        ]
        z_scores = [(sums[row, end] - sums[row, start]) / (end - start) ** 0.5 for start, end in family]
        assert (found.starts[row], found.ends[row]) == family[np.argmax(z_scores)]
        assert found.tried[row] == len(family)


def test_a_very_long_text_is_located_in_coarser_steps(detector, monkeypatch):
    monkeypatch.setattr(evidence, "_LONGEST_WALK", 1000)
    text = noise(4000) + simulated(detector.keys[0], 400) + noise(3000, 1)
    (passage,) = detector.detect(text, "curve").passages
    assert abs(passage.start - 4000) < 50 and abs(passage.end - 4400) < 50


@pytest.mark.slow
def test_the_search_has_one_valid_p_value(detector, monkeypatch):
    texts = np.random.default_rng(0).integers(0, 40_000, (3000, 600), np.uint32)

    def alarm_rate():
        found = evidence.count_evidence(detector.keys[0].watermark, texts, search=True)
        return np.mean(found.log_p <= np.log(0.01))

    assert 0.003 < alarm_rate() < 0.0135
    monkeypatch.setattr(
        evidence, "best_windows", lambda *given: windows.best_windows(*given)._replace(tried=1)
    )
    assert alarm_rate() > 0.1  # the control, which does not pay for its windows
