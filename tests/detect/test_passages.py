from dataclasses import replace

import numpy as np
import pytest

from benchmarks.detection_quality import passage_trials
from benchmarks.detection_texts import marked_ids, word_tokens
from dipmark_vllm.detect import evidence, passages
from dipmark_vllm.detect.result import Passage
from tests.detect.samples import HUMAN, MARKED, simulated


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


@pytest.mark.parametrize(
    "before", [HUMAN[:3000].strip(), HUMAN[:3000] + "你好" * 5], ids=["ASCII", "split characters"]
)
def test_offsets_by_decoding_are_the_tokenizers_own(detector, before):
    tokenizer = detector.keys[0].tokenizer
    batch, encoding = detector.batch([before]), tokenizer.encode(before)
    batch.ids(tokenizer, [0])
    for at in range(len(encoding) - 12, len(encoding)):
        offsets = batch.offsets(tokenizer, 0, False, np.array([5, at]))
        assert offsets.tolist() == [encoding.offsets[5][0], encoding.offsets[at][0]]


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


def test_the_table_and_the_loop_search_the_same_windows(monkeypatch):
    walks = [np.random.default_rng(n).normal(size=n).cumsum() for n in (21, 200, 257, 1000, 2049)]
    by_table = [passages.best_window(walk) for walk in walks]
    monkeypatch.setattr(passages, "_TABLE_TOKENS", 0)
    assert [passages.best_window(walk) for walk in walks] == by_table


@pytest.mark.slow
def test_the_search_has_one_valid_p_value(detector, monkeypatch):
    texts = np.random.default_rng(0).integers(0, 40_000, (3000, 600), np.uint32)

    def alarm_rate():
        return np.mean(evidence.Evidence(detector.keys[0].watermark, texts).log_p <= np.log(0.01))

    assert 0.003 < alarm_rate() < 0.0135
    monkeypatch.setattr(evidence, "best_window", lambda walk: (*passages.best_window(walk)[:2], 1))
    assert alarm_rate() > 0.1  # the control, which does not pay for its windows
